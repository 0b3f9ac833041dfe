#pragma once

#include <array>

#include "engine/speculative/prompt_lookup.h"

namespace kbit {

/// Chooses the draft length for speculative decoding, from running means of the acceptance rate and
/// of what a draft token costs. It keeps its total losses under kAllowance of the decode time.
class DraftPolicy {
 public:
  static constexpr double kAllowance = 0.02;
  /// A larger batch is compute-bound, so a draft token costs as much as it can save.
  static constexpr int kMaxSequences = 4;

  DraftPolicy();

  /// How many draft tokens to verify after an n-gram of length `matched`, in a batch of so many
  /// `sequences`.
  int draft_length(int matched, int sequences) const;
  /// Records whether a looked-up token was the one sampled, even if it was not verified as a draft.
  void record_lookup(int matched, bool was_right);
  /// Records a decode step, with its totals over all sequences.
  void record_step(int sequences, int draft_tokens, int accepted_tokens, double seconds);

 private:
  struct Costs {
    /// The time of a step without drafts. 0 until one is timed.
    double seconds = 0;
    /// What one draft token adds, as a fraction of `seconds`.
    double draft_token = 0.15;
    int steps_since_timed = 0;
  };

  /// Indexed by the n-gram's length.
  std::array<double, kMaxNgram + 1> acceptance_rates_{};
  /// Indexed by the batch size.
  std::array<Costs, kMaxSequences + 1> costs_{};
  /// The time that rejected drafts may still waste.
  double spare_seconds_ = 0;
};

}  // namespace kbit
