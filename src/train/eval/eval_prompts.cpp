#include "train/eval/eval_prompts.h"

#include <algorithm>
#include <map>

#include "base/arithmetic.h"
#include "base/progress.h"
#include "model/loading/kv_cache_sizer.h"

namespace kbit {

EvalPrompts::EvalPrompts(const train::Dataset& data, const train::ModelText& text,
                         const std::string& eos_token, const DecoderSpec& spec,
                         const Limits& limits)
    : tokenizer_(text.tokenizer), end_ids_(text.end_ids), limits_(limits) {
  for (const TokenId id : tokenizer_->stop_ids()) end_ids_.push_back(id);
  if (const auto id = tokenizer_->id_of(eos_token); id && !eos_token.empty())
    end_ids_.push_back(*id);
  for (const train::Example& example : data.examples) {
    for (const train::Answer& answer : example.answers()) {
      // A row that is trained from its start has no prompt.
      if (answer.prompt.size() <= std::max<size_t>(1, tokenizer_->start_ids().size())) continue;
      if (available_++ >= limits.max_prompts) continue;
      references_.push_back(answer);
      engine_.context =
          std::max<int>(engine_.context, answer.prompt.size() + answer_tokens(answer));
    }
  }
  engine_.context = std::min(engine_.context, spec.max_positions);
  // The engine preempts sequences if the KV cache is too small for a whole batch.
  constexpr int kTypicalTokens = 256;
  const int batch = std::min<int>(limits.batch, references_.size());
  const int tokens = std::max(engine_.context, batch * kTypicalTokens);
  engine_.cache.kv_blocks.assign(StateGroups(spec.states()).size(),
                                 static_cast<int>(divide_up(tokens, kKvBlockTokens)));
  engine_.cache.state_slots = batch;
  engine_.batch = {kTypicalTokens, batch};
}

int EvalPrompts::answer_tokens(const train::Answer& reference) const {
  return limits_.answer_tokens != 0 ? limits_.answer_tokens
                                    : 2 * static_cast<int>(reference.ids.size()) + 16;
}

std::string EvalPrompts::text_of(std::span<const TokenId> answer) const {
  const bool has_end = !answer.empty() && std::ranges::count(end_ids_, answer.back()) > 0;
  return tokenizer_->detokenize(answer.first(answer.size() - (has_end ? 1 : 0)), false);
}

std::vector<std::string> EvalPrompts::prompts() const {
  constexpr size_t kShownTokens = 100;
  std::vector<std::string> texts;
  for (const auto& [prompt, ids] : references_) {
    const bool is_cut = prompt.size() > kShownTokens;
    texts.push_back((is_cut ? "..." : "") +
                    tokenizer_->detokenize(is_cut ? prompt.last(kShownTokens) : prompt, false));
  }
  return texts;
}

std::vector<std::string> EvalPrompts::references() const {
  std::vector<std::string> texts;
  texts.reserve(references_.size());
  for (const train::Answer& reference : references_) texts.push_back(text_of(reference.ids));
  return texts;
}

std::uint64_t EvalPrompts::bytes(const Backend& backend, const DecoderSpec& spec,
                                 Compute compute) const {
  return KvCacheSizer(backend, spec, compute, engine_.batch.batch_tokens, engine_.cache.state_slots)
      .bytes(engine_.cache);
}

std::vector<std::string> EvalPrompts::answer(Backend& backend, Decoder& decoder, Compute compute,
                                             const std::shared_ptr<const Adapter>& adapter) const {
  if (references_.empty()) return {};
  Engine engine(backend, decoder, compute, engine_);
  const auto served = adapter ? std::make_shared<const EngineAdapter>(adapter) : nullptr;
  std::map<RequestId, std::vector<TokenId>> answers;
  for (const train::Answer& reference : references_) {
    answers[engine.submit({.prompt = {reference.prompt.begin(), reference.prompt.end()},
                           .max_tokens = answer_tokens(reference),
                           .sampling = {.temperature = 0},
                           .end_ids = end_ids_,
                           .adapter = served})] = {};
  }
  Progress progress("answering", references_.size(), Progress::Unit::items);
  while (engine.busy()) {
    for (const Event& event : engine.step()) {
      if (event.token != kNoToken) answers[event.request].push_back(event.token);
      if (event.finish != Finish::none) progress.advance(1);
    }
  }
  std::vector<std::string> texts;
  texts.reserve(answers.size());
  for (const auto& [request, ids] : answers) texts.push_back(text_of(ids));
  return texts;
}

}  // namespace kbit
