// Runs classifiers and reward models on the engine, whose results do not depend on the batch.
#include <algorithm>
#include <cmath>
#include <utility>

#include <nlohmann/json.hpp>

#include "base/json_numbers.h"
#include "base/progress.h"
#include "runtime/model_state.h"

namespace kbit {
namespace {

Classification classification_of(std::vector<float> logits, const ScoreHead& head) {
  if (!std::ranges::all_of(logits, [](float logit) { return std::isfinite(logit); }))
    throw not_finite_error();
  Classification result{.probabilities = head.probabilities(logits)};
  if (!result.probabilities.empty())
    result.label = head.labels[std::ranges::max_element(logits) - logits.begin()];
  result.logits = std::move(logits);
  return result;
}

}  // namespace

const ScoreHead& Model::State::require_score_head() const {
  if (const std::optional<ScoreHead>& head = source->architecture.score_head) return *head;
  throw error("{} is a language model, and has no score head to classify with", source->name)
      .cure("train one with `kbit train --method classify`");
}

std::vector<TokenId> Model::State::ids_to_classify(std::string_view text) const {
  const bool needs_eos = require_score_head().input == ScoreHead::Input::text_with_eos;
  const text::Tokenizer& own = *require_tokenizer().state_->tokenizer;
  std::vector<TokenId> ids = own.encode(text, true);
  const std::optional<TokenId> eos = own.eos_id();
  if (needs_eos && eos && (ids.empty() || ids.back() != *eos)) ids.push_back(*eos);
  return ids;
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
  std::vector<Classification> results(sequences.size());
  Progress progress("scoring", sequences.size(), Progress::Unit::items);
  EngineCall call(*this);
  for (size_t i = 0; i < sequences.size(); ++i) {
    const std::span<const TokenId> ids = head.pooled(sequences[i]);
    const auto pool = [&, i, length = std::ssize(ids)](int position, const Tensor& hidden) {
      if (position + hidden.rows() < length) return;
      results[i] = classification_of(logits_of(hidden.slice(hidden.rows() - 1, 1)), head);
      progress.advance(1);
    };
    call.submit({.prompt = {ids.begin(), ids.end()}, .on_hidden = pool});
  }
  while (call.busy()) call.step();
  return results;
}

}  // namespace kbit
