#include "train/eval/eval_prompts.h"

#include <algorithm>
#include <map>
#include <utility>

#include <nlohmann/json.hpp>

#include "base/arithmetic.h"
#include "base/json_numbers.h"
#include "base/progress.h"
#include "model/loading/kv_cache_sizer.h"
#include "train/rewards/built_in.h"

namespace kbit {
namespace {

std::vector<train::Answer> answers_to_imitate(const train::Dataset& data, size_t example) {
  using train::RowKind;
  const train::Example& row = data.examples[example];
  if (data.kind == RowKind::prompts) return {{row.ids, {}}};
  const bool is_wanted = data.kind == RowKind::answers ||
                         (data.kind == RowKind::pairs && example % 2 == 0) ||
                         (data.kind == RowKind::labelled_completions && data.labels[example] != 0);
  return is_wanted ? row.answers() : std::vector<train::Answer>();
}

}  // namespace

EvalPrompts::EvalPrompts(const train::Dataset& data, const train::ModelText& text,
                         const std::string& eos_token, const DecoderSpec& spec,
                         const Limits& limits)
    : data_(&data), tokenizer_(text.tokenizer), end_ids_(text.end_ids), limits_(limits) {
  for (const TokenId id : tokenizer_->stop_ids()) end_ids_.push_back(id);
  if (const auto id = tokenizer_->id_of(eos_token); id && !eos_token.empty())
    end_ids_.push_back(*id);
  // A row that is trained from its start has no prompt.
  const size_t start = data.kind == train::RowKind::prompts
                           ? 0
                           : std::max<size_t>(1, tokenizer_->start_ids().size());
  for (size_t example = 0; example < data.examples.size(); ++example) {
    const std::vector<train::Answer> answers = answers_to_imitate(data, example);
    for (const train::Answer& answer : answers) {
      const bool is_last = &answer == &answers.back();
      if (answer.prompt.size() <= start || (limits.only_last && !is_last)) continue;
      if (available_++ >= limits.max_prompts) continue;
      items_.push_back({answer, example, is_last});
      engine_.context =
          std::max<int>(engine_.context, answer.prompt.size() + answer_tokens(answer));
    }
  }
  engine_.context = std::min(engine_.context, spec.max_positions);
  // The engine preempts sequences if the KV cache is too small for a whole batch.
  constexpr int kTypicalTokens = 256;
  const int batch = std::min<int>(limits.batch, items_.size());
  const int tokens = std::max(engine_.context, batch * (kTypicalTokens + limits.min_answer_tokens));
  engine_.cache.kv_blocks.assign(StateGroups(spec.states()).size(),
                                 static_cast<int>(divide_up(tokens, kKvBlockTokens)));
  engine_.cache.state_slots = batch;
  engine_.batch = {kTypicalTokens, batch};
}

int EvalPrompts::answer_tokens(const train::Answer& item) const {
  if (limits_.answer_tokens != 0) return limits_.answer_tokens;
  return std::max(limits_.min_answer_tokens, 2 * static_cast<int>(item.ids.size()) + 16);
}

std::span<const TokenId> EvalPrompts::without_stop_token(std::span<const TokenId> answer) const {
  // The completion of a pair also holds the line break that a template puts after the stop token.
  const bool is_whole_turn = data_->kind != train::RowKind::answers;
  if (is_whole_turn) return {answer.begin(), std::ranges::find_first_of(answer, end_ids_)};
  const bool has_end = !answer.empty() && std::ranges::count(end_ids_, answer.back()) > 0;
  return answer.first(answer.size() - (has_end ? 1 : 0));
}

std::string EvalPrompts::text_of(std::span<const TokenId> answer) const {
  return tokenizer_->detokenize(without_stop_token(answer), false);
}

std::vector<std::string> EvalPrompts::prompts() const {
  constexpr size_t kShownTokens = 100;
  std::vector<std::string> texts;
  for (const Item& item : items_) {
    const bool is_cut = item.prompt.size() > kShownTokens;
    texts.push_back(
        (is_cut ? "..." : "") +
        tokenizer_->detokenize(is_cut ? item.prompt.last(kShownTokens) : item.prompt, false));
  }
  return texts;
}

std::optional<std::string> EvalPrompts::reference(size_t index) const {
  const Item& item = items_[index];
  return item.ids.empty() ? train::reference_text(reward_input(index, {})) : text_of(item.ids);
}

std::vector<std::string> EvalPrompts::references() const {
  std::vector<std::string> texts;
  texts.reserve(items_.size());
  for (size_t i = 0; i < items_.size(); ++i) texts.push_back(reference(i).value_or(""));
  return texts;
}

RewardInput EvalPrompts::reward_input(size_t index, const Completion& completion) const {
  const Item& item = items_[index];
  const auto plain_text = [&](std::span<const TokenId> ids) {
    return tokenizer_->detokenize(without_stop_token(ids), /*skip_special_tokens=*/true);
  };
  train::PromptRow row =
      item.is_last && !data_->prompts.empty()
          ? data_->prompts[item.example]
          : train::PromptRow{tokenizer_->detokenize(item.prompt, false), Json::object()};
  RewardInput input{dump_json(row.prompt), dump_json(row.columns), plain_text(completion.ids),
                    completion.ids, completion.finish == Finish::length};
  // A tool call is no text in its row, so the template's rendering of it is the reference.
  if (!item.ids.empty() && !train::reference_text(input)) {
    row.columns["answer"] = plain_text(item.ids);
    input.columns_json = dump_json(row.columns);
  }
  return input;
}

std::uint64_t EvalPrompts::bytes(const Backend& backend, const DecoderSpec& spec,
                                 Compute compute) const {
  return KvCacheSizer(backend, spec, compute, engine_.batch.batch_tokens, engine_.cache.state_slots)
      .bytes(engine_.cache);
}

std::vector<EvalPrompts::Completion> EvalPrompts::generate(
    Backend& backend, Decoder& decoder, Compute compute,
    const std::shared_ptr<const Adapter>& adapter) const {
  if (items_.empty()) return {};
  Engine engine(backend, decoder, compute, engine_);
  const auto served = adapter ? std::make_shared<const EngineAdapter>(adapter) : nullptr;
  std::map<RequestId, size_t> places;
  for (size_t i = 0; i < items_.size(); ++i) {
    const Item& item = items_[i];
    places[engine.submit({.prompt = {item.prompt.begin(), item.prompt.end()},
                          .max_tokens = answer_tokens(item),
                          .sampling = {.temperature = 0},
                          .end_ids = end_ids_,
                          .adapter = served})] = i;
  }
  std::vector<Completion> completions(items_.size());
  Progress progress("answering", items_.size(), Progress::Unit::items);
  while (engine.busy()) {
    for (const Event& event : engine.step()) {
      Completion& completion = completions[places.at(event.request)];
      if (event.token != kNoToken) completion.ids.push_back(event.token);
      completion.finish = event.finish;
      if (event.finish != Finish::none) progress.advance(1);
    }
  }
  return completions;
}

std::vector<std::string> EvalPrompts::answer(Backend& backend, Decoder& decoder, Compute compute,
                                             const std::shared_ptr<const Adapter>& adapter) const {
  std::vector<std::string> texts;
  for (const Completion& completion : generate(backend, decoder, compute, adapter))
    texts.push_back(text_of(completion.ids));
  return texts;
}

}  // namespace kbit
