#include "engine/speculative/draft_policy.h"

#include <algorithm>

namespace kbit {
namespace {

void move_towards(double& mean, double value, double weight) {
  mean += weight * (value - mean);
}

}  // namespace

DraftPolicy::DraftPolicy() {
  for (int matched = 1; matched <= kMaxNgram; ++matched)
    acceptance_rates_[matched] = matched / (matched + 3.0);
}

int DraftPolicy::draft_length(int matched, int sequences) const {
  // A step without drafts slows down as the context grows, so it is timed again now and then.
  constexpr int kMaxUntimedSteps = 16;
  if (matched == 0 || sequences > kMaxSequences || spare_seconds_ <= 0) return 0;
  const Costs& costs = costs_[sequences];
  if (costs.seconds == 0 || costs.steps_since_timed == kMaxUntimedSteps) return 0;
  int draft_tokens = 0;
  for (double probability = 1; draft_tokens < (kMaxDraftTokens + 1) / sequences - 1;
       ++draft_tokens) {
    probability *= acceptance_rates_[std::min(matched + draft_tokens, kMaxNgram)];
    // An accepted token saves this sequence's part of a step.
    if (probability / sequences <= costs.draft_token) break;
  }
  return draft_tokens;
}

void DraftPolicy::record_lookup(int matched, bool was_right) {
  if (matched > 0) move_towards(acceptance_rates_[matched], was_right ? 1 : 0, 1.0 / 16);
}

void DraftPolicy::record_step(int sequences, int draft_tokens, int accepted_tokens,
                              double seconds) {
  if (sequences > kMaxSequences) return;
  Costs& costs = costs_[sequences];
  if (draft_tokens == 0) {
    // The time is clamped, because an outlier says little about the next step.
    const bool is_first = costs.seconds == 0;
    move_towards(costs.seconds, is_first ? seconds : std::min(seconds, 2 * costs.seconds),
                 is_first ? 1 : 0.25);
    // The cost decays to its prior. Otherwise one that is too high would never be measured again.
    move_towards(costs.draft_token, Costs().draft_token, 1.0 / 256);
    costs.steps_since_timed = 0;
  } else {
    // A pause, such as a suspended process, must not be charged to the draft.
    seconds = std::min(seconds, 4 * (1 + draft_tokens) * costs.seconds);
    move_towards(costs.draft_token,
                 std::clamp((seconds / costs.seconds - 1) / draft_tokens, 0.02, 1.0), 0.1);
    ++costs.steps_since_timed;
    spare_seconds_ += costs.seconds * (sequences + accepted_tokens) / sequences - seconds;
  }
  // The savings are capped, so that one request's gains do not pay for long losses in the next.
  spare_seconds_ = std::min(spare_seconds_ + kAllowance * costs.seconds, 2 * costs.seconds);
}

}  // namespace kbit
