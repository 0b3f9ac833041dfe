#include "train/inference/row_runner.h"

#include <map>
#include <span>
#include <utility>

#include <nlohmann/json.hpp>

#include "base/classification_json.h"
#include "base/json_numbers.h"
#include "runtime/generation_writer.h"
#include "runtime/request_builder.h"

namespace kbit::train {
namespace {

/// Generates with continuous batching: a new row joins as soon as another has ended.
class GeneratingRunner final : public RowRunner {
 public:
  GeneratingRunner(Model::State& model, const GenerateOptions& options)
      : options_(options), builder_(model, options), call_(model) {}

  Json failed_columns() const override {
    return {{"generated_text", nullptr}, {"finish_reason", "error"}};
  }

  Json settings() const override {
    const Request& request = builder_.settings();
    const SamplingParams& sampling = request.sampling;
    Json all{{"max_tokens", request.max_tokens},
             {"temperature", sampling.temperature},
             {"top_p", sampling.top_p},
             {"top_k", sampling.top_k},
             {"min_p", sampling.min_p},
             {"repetition_penalty", sampling.repetition_penalty},
             {"seed", options_.seed ? Json(*options_.seed) : Json()},
             {"stop", request.stop},
             {"EOS tokens", request.end_ids},
             {"response_format", options_.response_format},
             {"tool_choice", options_.tool_choice}};
    if (request.min_tokens > 0) all["min_tokens"] = request.min_tokens;
    if (!options_.structured_outputs.empty())
      all["structured_outputs"] = options_.structured_outputs;
    return all;
  }

  void submit(std::int64_t index, Json prompt, std::uint64_t seed) override {
    PreparedRequest prepared = prompt.is_string() ? builder_.for_text(prompt.get<std::string>())
                                                  : builder_.for_chat(std::move(prompt));
    prepared.request.sampling.seed = seed;
    Running row{index, GenerationWriter(prepared.request, prepared.format)};
    running_.emplace(call_.submit(std::move(prepared.request)), std::move(row));
  }

  size_t unfinished() const override { return running_.size(); }

  std::int64_t step(const OnResult& on_result) override {
    std::int64_t tokens = 0;
    for (const Event& event : call_.step()) {
      Running& row = running_.at(call_.index_of(event));
      row.writer.add(event, 0);
      if (event.token != kNoToken) ++tokens;
      if (event.finish == Finish::none) continue;
      const Generation& result = row.writer.result;
      on_result(row.index,
                {{"generated_text", result.text}, {"finish_reason", result.finish_reason}});
      running_.erase(call_.index_of(event));
    }
    return tokens;
  }

 private:
  struct Running {
    std::int64_t index;
    GenerationWriter writer;
  };

  GenerateOptions options_;
  RequestBuilder builder_;
  EngineCall call_;
  std::map<size_t, Running> running_;
};

class ClassifyingRunner final : public RowRunner {
 public:
  explicit ClassifyingRunner(Model::State& model) : model_(model) {}

  Json failed_columns() const override {
    Classification example{.logits = std::vector<float>(model_.info.labels.size())};
    example.probabilities = model_.require_score_head().probabilities(example.logits);
    Json columns = describe_as_json(example, model_.info);
    for (Json& value : columns) value = nullptr;
    return columns;
  }

  Json settings() const override { return {{"labels", model_.info.labels}}; }

  void submit(std::int64_t index, Json prompt, std::uint64_t /*seed*/) override {
    std::vector<TokenId> ids =
        prompt.is_string() ? model_.ids_to_classify(prompt.get<std::string>())
                           : model_.ids_to_classify(Conversation::from_json(dump_json(prompt)));
    const std::span<const TokenId> pooled = model_.require_score_head().pooled(ids);
    model_.engine->check({.prompt = {pooled.begin(), pooled.end()}, .pooling = Pooling()});
    indices_.push_back(index);
    sequences_.push_back(std::move(ids));
  }

  size_t unfinished() const override { return indices_.size(); }

  std::int64_t step(const OnResult& on_result) override {
    const std::vector<Classification> results = model_.classify(sequences_);
    for (size_t i = 0; i < results.size(); ++i)
      on_result(indices_[i], describe_as_json(results[i], model_.info));
    indices_.clear();
    sequences_.clear();
    return 0;
  }

 private:
  Model::State& model_;
  std::vector<std::int64_t> indices_;
  std::vector<std::vector<TokenId>> sequences_;
};

}  // namespace

std::unique_ptr<RowRunner> make_row_runner(Model::State& model, const GenerateOptions& options) {
  if (model.info.labels.empty()) return std::make_unique<GeneratingRunner>(model, options);
  return std::make_unique<ClassifyingRunner>(model);
}

}  // namespace kbit::train
