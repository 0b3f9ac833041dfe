#include "kbit/model.h"

#include <utility>

#include "base/clock.h"
#include "runtime/model_state.h"

namespace kbit {
namespace {

void require_one_answer(const GenerateOptions& options) {
  if (options.n == 1) return;
  throw error("n is {}, but this call returns one answer", options.n)
      .cure("use generate_batch or chat_batch");
}

}  // namespace

Model Model::load(const std::string& model, const LoadOptions& options) {
  const Stopwatch clock;
  OpenedModel opened(model, options, QuantPolicy(options));
  auto state = std::make_unique<State>(opened);
  state->info.load_seconds = clock.seconds();
  return Model(std::move(state));
}

Model Model::with_adapter(const std::string& adapter) {
  const Stopwatch clock;
  const OpenedModel opened = state_->source->with_other_adapter(adapter);
  const EngineCall call(*state_);
  auto state = std::make_unique<State>(*state_, opened);
  state->info.load_seconds = clock.seconds();
  return Model(std::move(state));
}

Model::Model(std::unique_ptr<State> state) : state_(std::move(state)) {}
Model::Model(Model&& other) noexcept = default;
Model& Model::operator=(Model&& other) noexcept = default;
Model::~Model() = default;

const ModelInfo& Model::info() const {
  return state_->info;
}

const Tokenizer& Model::tokenizer() const {
  return state_->require_tokenizer();
}

Generation Model::generate(std::string_view prompt, const GenerateOptions& options,
                           const TextCallback& on_text) {
  require_one_answer(options);
  const std::string text(prompt);
  return state_->generate({&text, 1}, options, on_text).front();
}

std::vector<Generation> Model::generate_batch(std::span<const std::string> prompts,
                                              const GenerateOptions& options) {
  return state_->generate(prompts, options, {});
}

Generation Model::chat(const Conversation& conversation, const GenerateOptions& options,
                       const TextCallback& on_text) {
  require_one_answer(options);
  return state_->chat({&conversation, 1}, options, on_text).front();
}

std::vector<Generation> Model::chat_batch(std::span<const Conversation> conversations,
                                          const GenerateOptions& options) {
  return state_->chat(conversations, options, {});
}

std::vector<Classification> Model::classify(std::span<const std::string> texts,
                                            std::optional<bool> raw) {
  const bool is_raw = raw.value_or(info().takes_plain_text);
  std::vector<std::vector<TokenId>> sequences;
  sequences.reserve(texts.size());
  for (const std::string& text : texts) {
    sequences.push_back(is_raw ? state_->ids_to_classify(text)
                               : state_->ids_to_classify(Conversation().add("user", text)));
  }
  return state_->classify(sequences);
}

std::vector<Classification> Model::classify(std::span<const Conversation> conversations) {
  std::vector<std::vector<TokenId>> sequences;
  sequences.reserve(conversations.size());
  for (const Conversation& conversation : conversations)
    sequences.push_back(state_->ids_to_classify(conversation));
  return state_->classify(sequences);
}

std::vector<std::vector<float>> Model::embed(std::span<const std::string> texts,
                                             const EmbedOptions& options) {
  return state_->embed(texts, options);
}

std::vector<float> Model::logits(std::span<const TokenId> ids) {
  return state_->logits(ids);
}

Evaluation Model::evaluate(std::string_view text, const EvalOptions& options) {
  return state_->evaluate(text, options);
}

BenchResult Model::bench(const BenchOptions& options) {
  return state_->bench(options);
}

}  // namespace kbit
