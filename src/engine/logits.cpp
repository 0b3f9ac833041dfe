#include "engine/logits.h"

#include <algorithm>
#include <cmath>

#include "backend/sampling.h"

namespace kbit {
namespace {

/// Calls `visit(id, count)` for each distinct token.
template <class Visitor>
void count_tokens(std::span<const TokenId> tokens, const Visitor& visit) {
  std::vector<TokenId> sorted(tokens.begin(), tokens.end());
  std::ranges::sort(sorted);
  for (auto at = sorted.begin(); at != sorted.end();) {
    const auto end = std::upper_bound(at, sorted.end(), *at);
    visit(*at, static_cast<float>(end - at));
    at = end;
  }
}

}  // namespace

TokenLogprobs logprobs_of(std::span<const float> logits, TokenId token, int top) {
  const float largest = std::ranges::max(logits);
  double total = 0;
  std::vector<std::pair<TokenId, float>> best;
  for (TokenId id = 0; id < std::ssize(logits); ++id) {
    const float logit = logits[id];
    total += std::exp(logit - largest);
    if (top == 0 || (std::ssize(best) == top && logit <= best.back().second)) continue;
    best.emplace(std::ranges::find_if(best, [&](auto other) { return other.second < logit; }), id,
                 logit);
    if (std::ssize(best) > top) best.pop_back();
  }
  const double offset = largest + std::log(total);
  for (auto& [id, value] : best) value = static_cast<float>(value - offset);
  return {token, static_cast<float>(logits[token] - offset), std::move(best)};
}

void adjust_logits(std::span<float> logits, const Adjustments& adjustments,
                   float repetition_penalty, std::span<const TokenId> tokens,
                   size_t prompt_length) {
  for (const auto& [id, bias] : adjustments.bias) logits[id] += bias;
  if (repetition_penalty != 1) {
    count_tokens(
        tokens, [&](TokenId id, float) { logits[id] = penalized(logits[id], repetition_penalty); });
  }
  count_tokens(tokens.subspan(prompt_length), [&](TokenId id, float count) {
    logits[id] -= adjustments.presence_penalty + adjustments.frequency_penalty * count;
  });
}

void mask_logits(std::span<float> logits, std::span<const std::uint64_t> allowed) {
  for (size_t first = 0; first < logits.size(); first += 64) {
    const std::uint64_t bits = first / 64 < allowed.size() ? allowed[first / 64] : 0;
    for (size_t i = 0; i < std::min<size_t>(64, logits.size() - first); ++i)
      logits[first + i] = (bits >> i & 1) != 0 ? logits[first + i] : -HUGE_VALF;
  }
}

}  // namespace kbit
