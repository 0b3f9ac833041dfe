#pragma once

#include <cmath>
#include <cstdint>
#include <span>

#include "base/random.h"
#include "kbit/tokenizer.h"

namespace kbit {

/// How to sample a token. The steps apply in the order of the fields, as in transformers, and each
/// filter keeps all tokens that tie with the last one it keeps.
struct SamplingParams {
  float repetition_penalty = 1;
  /// 0 is greedy: the lowest id among the largest logits.
  float temperature = 0;
  /// 0 keeps every token.
  int top_k = 0;
  float top_p = 1;
  float min_p = 0;
  std::uint64_t seed = 0;
};

/// One token to sample.
struct SampleRequest {
  SamplingParams sampling;
  /// The sequence so far. Its length is the position of the new token.
  std::span<const TokenId> history;
};

/// What sampling returns when the logits hold a NaN, or no finite maximum.
inline constexpr TokenId kNoToken = -1;

// Sampling uses the Gumbel-max trick: the token is the argmax of `logit / temperature +
// gumbel(noise)`. Keying the noise by seed, position and token makes the choice independent of
// batching and of the order of evaluation.

inline std::uint64_t noise_key(const SampleRequest& request) {
  return mix_bits(mix_bits(request.sampling.seed) + request.history.size());
}

constexpr std::uint32_t token_noise(std::uint64_t key, TokenId token) {
  return static_cast<std::uint32_t>(mix_bits(key + static_cast<std::uint64_t>(token)) >> 32);
}

/// Falls as `noise` rises, and never exceeds `-log((noise + 0.5) / 2^32)`.
inline double gumbel(std::uint32_t noise) {
  return -std::log(-std::log1p(-(noise + 0.5) * 0x1p-32));
}

constexpr float penalized(float logit, float penalty) {
  return logit < 0 ? logit * penalty : logit / penalty;
}

}  // namespace kbit
