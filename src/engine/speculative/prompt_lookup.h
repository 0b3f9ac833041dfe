// Speculative decoding by prompt lookup: what to guess, and when guessing pays. Works on ids and
// seconds alone.
#pragma once

#include <array>
#include <span>

#include "kbit/tokenizer.h"

namespace kbit {

inline constexpr int kMaxDraftTokens = 11;
/// Longer matches count as this long.
inline constexpr int kMaxNgram = 12;

/// What followed an earlier appearance of a sequence's end.
struct Draft {
  /// How many tokens matched. 0 if the last one is new.
  int matched = 0;
  std::array<TokenId, kMaxDraftTokens> tokens{};
};

/// Takes the latest of the longest matches. A repetition that reaches the end goes on repeating.
Draft look_up_ngram(std::span<const TokenId> tokens);

/// Learns how often guesses are right and what they cost. It also keeps an account, which holds all
/// its losses under kAllowance of the time that decoding takes.
class DraftPolicy {
 public:
  static constexpr double kAllowance = 0.02;
  /// With more, a step is bound by arithmetic, and a guess costs as much as it can gain.
  static constexpr int kMaxSequences = 4;

  DraftPolicy();

  /// For one of so many sequences in a step.
  int draft_length(int matched, int sequences) const;
  /// A lookup teaches as much whether it was used or not.
  void record_lookup(int matched, bool was_right);
  /// For a step that only decoded.
  void record_step(int sequences, int draft_tokens, int accepted_tokens, double seconds);

 private:
  struct Costs {
    /// Of a step without guesses. 0 until one is timed.
    double seconds = 0;
    /// What a guess adds, as a share of that.
    double draft_token = 0.15;
    int steps_since_timed = 0;
  };

  /// By the length of the match.
  std::array<double, kMaxNgram + 1> chances_{};
  std::array<Costs, kMaxSequences + 1> costs_{};
  double spare_seconds_ = 0;
};

}  // namespace kbit
