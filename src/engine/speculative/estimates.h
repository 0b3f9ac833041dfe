// The running estimates from which the Speculator chooses each draft's length.
#pragma once

#include <array>

#include "engine/speculative/drafter.h"

namespace kbit {

/// Calibrates one drafter's confidence against how often its tokens are the sampled ones.
class AcceptanceRates {
 public:
  /// The mean acceptance rate that a drafter is assumed to have before it has been tried.
  static constexpr double kPrior = 0.7;

  /// The probability that a token of this confidence is accepted, if those before it are.
  double at(float confidence) const;
  /// The same probability for a token that has not been proposed yet.
  double mean() const;
  void record(float confidence, bool was_right);

 private:
  /// Sums in which older tokens count less.
  struct Counts {
    void add(float confidence, bool was_right);

    double tokens = 0;
    double right = 0;
    double confidences = 0;
  };

  static constexpr int kBins = 16;
  static int bin_of(float confidence);

  Counts all_;
  std::array<Counts, kBins> bins_{};
};

/// A running mean of a drafter's time for some work, as a fraction of a plain step. A fraction
/// stays right while the machine's speed varies.
class RelativeCost {
 public:
  explicit RelativeCost(double prior = 0) : prior_(prior), value_(prior) {}

  double value() const { return value_; }
  void record(double sample);
  /// Lowers a cost above the prior a little. One that is too high is otherwise never measured
  /// again.
  void decay();

 private:
  double prior_;
  double value_;
  int samples_ = 0;
};

/// The time of the target's step at one batch size, for each total of draft tokens. It assumes no
/// shape of that curve except that it rises, since kernels have cliffs.
class StepTimes {
 public:
  /// The seconds of a plain step, which has no draft tokens. 0 until one is timed.
  double plain() const { return plain_; }
  /// What so many draft tokens add to a plain step, in seconds.
  double extra(int draft_tokens) const { return plain_ * extras_[draft_tokens]; }
  /// The most draft tokens for the next step. Larger steps are explored gradually, and it is 0 when
  /// a plain step must be timed.
  int max_draft_tokens() const;
  void record(int draft_tokens, double seconds);

 private:
  /// The measurements of one total of draft tokens.
  struct Timing {
    /// What it adds, as a fraction of a plain step.
    double extra = 0;
    int samples = 0;
    /// Falls from 1 while it is not timed, and the estimate falls towards the prior with it.
    /// Otherwise a total that once seemed slow would never be tried again.
    double freshness = 0;
  };

  void update_curve();

  double plain_ = 0;
  int steps_since_plain_ = 0;
  int largest_timed_ = 0;
  std::array<Timing, kMaxVerifiedRows> timings_{};
  /// The estimate for each total, as a fraction of a plain step.
  std::array<double, kMaxVerifiedRows> extras_{};
};

}  // namespace kbit
