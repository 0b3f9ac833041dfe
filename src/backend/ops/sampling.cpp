#include "backend/ops/sampling.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <vector>

#include "backend/ops/host_math.h"

namespace kbit {
namespace {

/// The lowest score that top-k, top-p and min-p keep.
double least_kept(std::vector<double> scores, const SamplingParams& sampling) {
  std::ranges::sort(scores, std::greater());
  if (sampling.top_k > 0 && sampling.top_k < std::ssize(scores)) {
    std::erase_if(scores, [least = scores[sampling.top_k - 1]](double s) { return s < least; });
  }
  const std::vector<double> probabilities = host_math::softmax(scores);
  size_t kept = 1;
  for (double mass = probabilities[0]; kept < probabilities.size(); mass += probabilities[kept++]) {
    if (sampling.top_p < 1 && mass >= sampling.top_p) break;
    if (probabilities[kept] < sampling.min_p * probabilities[0]) break;
  }
  return scores[kept - 1];
}

TokenId sample_row(std::span<const float> logits, const SampleRequest& request) {
  const SamplingParams& sampling = request.sampling;
  std::vector<double> scores(logits.begin(), logits.end());
  if (sampling.repetition_penalty != 1) {
    for (const TokenId id : request.history)
      scores[id] = penalized(logits[id], sampling.repetition_penalty);
  }
  if (std::ranges::any_of(scores, [](double s) { return std::isnan(s); }) ||
      !std::isfinite(std::ranges::max(scores))) {
    return kNoToken;
  }
  if (sampling.temperature > 0) {
    for (double& score : scores) score /= sampling.temperature;
    const double least = least_kept(scores, sampling);
    for (TokenId id = 0; id < std::ssize(scores); ++id) {
      scores[id] += scores[id] < least ? -HUGE_VAL : gumbel(token_noise(noise_key(request), id));
    }
  }
  return static_cast<TokenId>(std::ranges::max_element(scores) - scores.begin());
}

}  // namespace

Tensor SamplingOps::sample(const Tensor& logits, std::span<const SampleRequest> requests) {
  const auto z = on_host(logits);
  const auto ids = on_host<TokenId>(temporary(DType::int32, logits.rows(), 1));
  for (std::int64_t row = 0; row < logits.rows(); ++row)
    *ids[row] = sample_row({z[row], z[row + 1]}, requests[row]);
  return ids.commit();
}

}  // namespace kbit
