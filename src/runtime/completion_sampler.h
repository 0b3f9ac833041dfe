// Samples several completions for each of some prompts, as on-policy training needs them.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <vector>

#include "engine/engine.h"

namespace kbit {

struct SamplerSettings {
  Compute compute = Compute::fast;
  EngineLimits limits{};
  /// Each completion has a seed of its own, so the one here is not used.
  SamplingParams sampling;
  int max_tokens = 0;
  std::vector<TokenId> end_ids;
};

struct SamplerPrompt {
  std::vector<TokenId> ids;
  /// One completion is sampled for each seed. There is at least one.
  std::vector<std::uint64_t> seeds;
};

struct SampledCompletion {
  /// The stop token is included.
  std::vector<TokenId> ids;
  /// The log-probability of each token under softmax(logits / temperature), before any penalty or
  /// filter.
  std::vector<float> logprobs;
  Finish finish = Finish::none;
};

/// Runs an engine of its own, so no cached block outlives it. The adapter must not change
/// meanwhile.
///
/// A prompt's first completion starts alone, and the others follow once it is prefilled. They find
/// the prompt's full KV blocks in the prefix cache, and compute only the tokens after those.
class CompletionSampler {
 public:
  /// `adapter` must have been prepared by `decoder`.
  CompletionSampler(Backend& backend, Decoder& decoder, std::shared_ptr<const Adapter> adapter,
                    SamplerSettings settings, std::vector<SamplerPrompt> prompts);

  /// Runs up to `steps` forward passes, and returns how many completions have ended so far.
  std::int64_t advance(int steps);
  /// The completions, in the order of the prompts and their seeds.
  std::vector<SampledCompletion>& completions() { return completions_; }
  /// How many prompt tokens came from the prefix cache.
  std::int64_t cached_tokens() const { return cached_tokens_; }

 private:
  /// A request, as the index of its prompt and of its seed.
  struct Place {
    size_t prompt;
    size_t seed;
  };

  void submit(Place place);
  void record(const Event& event);

  SamplerSettings settings_;
  std::vector<SamplerPrompt> prompts_;
  std::shared_ptr<const EngineAdapter> adapter_;
  Engine engine_;
  std::map<RequestId, Place> places_;
  /// For each prompt that has started, the index of its first completion.
  std::vector<size_t> first_completions_;
  std::vector<SampledCompletion> completions_;
  std::int64_t finished_ = 0;
  std::int64_t cached_tokens_ = 0;
};

}  // namespace kbit
