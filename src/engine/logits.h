// Logit processors and log-probabilities. Few requests use them, so they run on the host for every
// device.
#pragma once

#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "kbit/tokenizer.h"

namespace kbit {

/// Natural logarithms of the model's own probabilities, before any bias, penalty or filter.
struct TokenLogprobs {
  TokenId token;
  float logprob;
  /// The likeliest token comes first, and on a tie the lower id.
  std::vector<std::pair<TokenId, float>> top;
};

TokenLogprobs logprobs_of(std::span<const float> logits, TokenId token, int top);

/// OpenAI's `logit_bias` and penalties.
struct Adjustments {
  std::vector<std::pair<TokenId, float>> bias;
  /// Subtracted from the logit of a generated token: the first once, the second per occurrence.
  float presence_penalty = 0;
  float frequency_penalty = 0;

  bool any() const { return !bias.empty() || presence_penalty != 0 || frequency_penalty != 0; }
};

/// Applies the bias, the repetition penalty and then the other two, as vLLM does. The answer is
/// what follows the first `prompt_length` of `tokens`.
void adjust_logits(std::span<float> logits, const Adjustments& adjustments,
                   float repetition_penalty, std::span<const TokenId> tokens, size_t prompt_length);

/// Sets the logit of every token whose bit in `allowed` is clear or missing to minus infinity.
void mask_logits(std::span<float> logits, std::span<const std::uint64_t> allowed);

}  // namespace kbit
