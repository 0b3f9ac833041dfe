#include "engine/speculative/prompt_lookup.h"

#include <algorithm>

namespace kbit {
namespace {

void move_towards(double& mean, double value, double weight) {
  mean += weight * (value - mean);
}

}  // namespace

Draft look_up_ngram(std::span<const TokenId> tokens) {
  const auto size = static_cast<int>(tokens.size());
  Draft found;
  int start = 0;
  for (int end = size - 1; end > found.matched && found.matched < kMaxNgram; --end) {
    const int most = std::min(end, kMaxNgram);
    int length = 0;
    while (length < most && tokens[end - 1 - length] == tokens[size - 1 - length]) ++length;
    if (length <= found.matched) continue;
    found.matched = length;
    start = end;
  }
  for (int i = 0; i < kMaxDraftTokens && found.matched > 0; ++i)
    found.tokens[i] = tokens[start + i % (size - start)];
  return found;
}

DraftPolicy::DraftPolicy() {
  for (int matched = 1; matched <= kMaxNgram; ++matched)
    chances_[matched] = matched / (matched + 3.0);
}

int DraftPolicy::draft_length(int matched, int sequences) const {
  // A plain step grows with the context, so it is timed again now and then.
  constexpr int kMaxUntimedSteps = 16;
  if (matched == 0 || sequences > kMaxSequences || spare_seconds_ <= 0) return 0;
  const Costs& costs = costs_[sequences];
  if (costs.seconds == 0 || costs.steps_since_timed == kMaxUntimedSteps) return 0;
  int draft_tokens = 0;
  for (double chance = 1; draft_tokens < (kMaxDraftTokens + 1) / sequences - 1; ++draft_tokens) {
    chance *= chances_[std::min(matched + draft_tokens, kMaxNgram)];
    // A right guess saves this sequence's share of a step.
    if (chance / sequences <= costs.draft_token) break;
  }
  return draft_tokens;
}

void DraftPolicy::record_lookup(int matched, bool was_right) {
  if (matched > 0) move_towards(chances_[matched], was_right ? 1 : 0, 1.0 / 16);
}

void DraftPolicy::record_step(int sequences, int draft_tokens, int accepted_tokens,
                              double seconds) {
  if (sequences > kMaxSequences) return;
  Costs& costs = costs_[sequences];
  if (draft_tokens == 0) {
    // A step that was disturbed says little about the next.
    const bool is_first = costs.seconds == 0;
    move_towards(costs.seconds, is_first ? seconds : std::min(seconds, 2 * costs.seconds),
                 is_first ? 1 : 0.25);
    // Without this, a cost that was once too high to guess would never be measured again.
    move_towards(costs.draft_token, Costs().draft_token, 1.0 / 256);
    costs.steps_since_timed = 0;
  } else {
    // A pause, such as a suspended process, is not the guesses' fault.
    seconds = std::min(seconds, 4 * (1 + draft_tokens) * costs.seconds);
    move_towards(costs.draft_token,
                 std::clamp((seconds / costs.seconds - 1) / draft_tokens, 0.02, 1.0), 0.1);
    ++costs.steps_since_timed;
    spare_seconds_ += costs.seconds * (sequences + accepted_tokens) / sequences - seconds;
  }
  // What one answer gained must not pay for long losses in the next.
  spare_seconds_ = std::min(spare_seconds_ + kAllowance * costs.seconds, 2 * costs.seconds);
}

}  // namespace kbit
