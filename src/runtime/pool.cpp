// Classifies and embeds texts on the engine, whose results do not depend on the batch.
#include <algorithm>
#include <utility>

#include <nlohmann/json.hpp>

#include "base/interrupt.h"
#include "base/json_numbers.h"
#include "base/progress.h"
#include "runtime/embedder.h"
#include "runtime/model_state.h"

namespace kbit {
namespace {

std::vector<std::vector<float>> pool_batch(Model::State& model,
                                           std::vector<std::vector<TokenId>> sequences,
                                           const Pooling& pooling, const char* activity) {
  std::vector<std::vector<float>> results(sequences.size());
  Progress progress(activity, sequences.size(), Progress::Unit::items);
  EngineCall call(model);
  for (std::vector<TokenId>& ids : sequences)
    call.submit({.prompt = std::move(ids), .pooling = pooling});
  while (call.busy()) {
    for (const Event& event : call.step()) {
      results[call.index_of(event)] = event.pooled;
      progress.advance(1);
    }
  }
  return results;
}

Classification classification_of(std::vector<float> logits, const ScoreHead& head) {
  Classification result{.probabilities = head.probabilities(logits)};
  if (!result.probabilities.empty())
    result.label = head.labels[std::ranges::max_element(logits) - logits.begin()];
  result.logits = std::move(logits);
  return result;
}

}  // namespace

const ScoreHead& Model::State::require_score_head() const {
  if (const std::optional<ScoreHead>& head = source->architecture.score_head) return *head;
  throw error("{} is {} model, and has no score head to classify with", source->name,
              source->architecture.is_embedding_model() ? "an embedding" : "a language")
      .cure("train one with `kbit train --method classify`");
}

std::vector<TokenId> Model::State::ids_to_classify(std::string_view text) const {
  const bool needs_eos = require_score_head().input == ScoreHead::Input::text_with_eos;
  return InputEncoder({.tokenizer = text_tokenizer().get(), .appends_eos = needs_eos}).encode(text);
}

std::vector<TokenId> Model::State::ids_to_classify(const Conversation& conversation) const {
  require_score_head();
  Json request = parse_json_as_spelled(conversation.json(), "the conversation");
  request.emplace("add_generation_prompt", false);
  return require_tokenizer().state_->require_chat().render(request).ids;
}

std::vector<Classification> Model::State::classify(
    std::span<const std::vector<TokenId>> sequences) {
  const ScoreHead& head = require_score_head();
  std::vector<std::vector<TokenId>> unpadded;
  unpadded.reserve(sequences.size());
  for (const std::vector<TokenId>& sequence : sequences) {
    const std::span<const TokenId> ids = head.pooled(sequence);
    unpadded.emplace_back(ids.begin(), ids.end());
  }
  std::vector<Classification> results;
  results.reserve(sequences.size());
  for (std::vector<float>& values :
       pool_batch(*this, std::move(unpadded), {.applies_head = true}, "scoring"))
    results.push_back(classification_of(std::move(values), head));
  return results;
}

std::vector<std::vector<float>> Model::State::embed(std::span<const std::string> texts,
                                                    const EmbedOptions& options) {
  if (source->architecture.score_head) {
    throw error("{} is a classifier or a reward model, so it gives no embeddings", source->name)
        .cure("use classify");
  }
  const Tokenizer::State& own = *require_tokenizer().state_;
  const Embedder embedder(
      {embedding, *own.tokenizer, own.chat, info.context, decoder->spec().hidden_size}, options);
  std::vector<std::vector<TokenId>> sequences;
  sequences.reserve(texts.size());
  for (const std::string& input : texts) {
    check_interrupt();
    sequences.push_back(embedder.encoder().encode(input));
  }
  std::vector<std::vector<float>> results =
      pool_batch(*this, std::move(sequences), embedder.pooling(), "embedding");
  for (std::vector<float>& values : results) values = embedder.finish(std::move(values));
  return results;
}

}  // namespace kbit
