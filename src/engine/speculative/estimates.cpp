#include "engine/speculative/estimates.h"

#include <algorithm>
#include <cmath>

namespace kbit {
namespace {

constexpr int kSamplesInMean = 8;
/// The fraction by which a cost falls towards its prior in each step.
constexpr double kCostDecay = 1.0 / 256;

void move_towards(double& mean, double value, double weight) {
  mean += weight * (value - mean);
}

/// Counts a sample and returns its weight: that of a plain mean at first, and then a constant.
double next_weight(int& samples) {
  samples = std::min(samples + 1, kSamplesInMean);
  return 1.0 / samples;
}

}  // namespace

void AcceptanceRates::Counts::add(float confidence, bool was_right) {
  constexpr double kKept = 1 - 1.0 / 48;
  tokens = kKept * tokens + 1;
  right = kKept * right + (was_right ? 1 : 0);
  confidences = kKept * confidences + confidence;
}

int AcceptanceRates::bin_of(float confidence) {
  return std::clamp(static_cast<int>(confidence * kBins), 0, kBins - 1);
}

double AcceptanceRates::at(float confidence) const {
  // The prior of a bin's rate is the confidence, scaled by the drafter's overall acceptance rate.
  constexpr double kPriorTokens = 6;
  const double trust = (all_.right + 2) / (all_.confidences + 2);
  const Counts& bin = bins_[bin_of(confidence)];
  return (bin.right + kPriorTokens * std::min(1.0, trust * confidence)) /
         (bin.tokens + kPriorTokens);
}

double AcceptanceRates::mean() const {
  constexpr double kPriorTokens = 2;
  return (all_.right + kPriorTokens * kPrior) / (all_.tokens + kPriorTokens);
}

void AcceptanceRates::record(float confidence, bool was_right) {
  all_.add(confidence, was_right);
  bins_[bin_of(confidence)].add(confidence, was_right);
}

void RelativeCost::record(double sample) {
  // A pause, such as a suspended process, says little about the next time.
  move_towards(value_, std::min(sample, 3 * value_), next_weight(samples_));
}

void RelativeCost::decay() {
  move_towards(value_, std::min(value_, prior_), kCostDecay);
}

int StepTimes::max_draft_tokens() const {
  // Steps with drafts cannot tell their own cost from a machine that has become slower.
  constexpr int kMaxStepsSincePlain = 48;
  if (plain_ == 0 || steps_since_plain_ >= kMaxStepsSincePlain) return 0;
  return std::min(2 * largest_timed_ + 2, kMaxVerifiedRows - 1);
}

void StepTimes::record(int draft_tokens, double seconds) {
  if (draft_tokens == 0) {
    const double weight = steps_since_plain_ > kSamplesInMean ? 0.5 : 0.25;
    if (plain_ == 0) plain_ = seconds;
    move_towards(plain_, std::min(seconds, 2 * plain_), weight);
    steps_since_plain_ = 0;
    return update_curve();
  }
  ++steps_since_plain_;
  largest_timed_ = std::max(largest_timed_, draft_tokens);
  Timing& own = timings_[draft_tokens];
  // A pause, such as a suspended process, must not be charged to the draft.
  const double steps =
      std::min(seconds / plain_, own.samples == 0 ? 2 + draft_tokens : 2 * (1 + own.extra));
  // Once a total is known, a surprise is as likely to come from the machine or a longer context.
  const double drift = own.samples > 2 ? steps / (1 + own.extra) : 1;
  move_towards(own.extra, std::max(0.0, steps - 1),
               std::max(next_weight(own.samples), 1 - own.freshness));
  own.freshness = 1;
  plain_ *= steps < 1 ? (1 + steps) / 2 : 1 + (drift - 1) / kSamplesInMean;
  update_curve();
}

void StepTimes::update_curve() {
  // No step costs more than a larger one lately did.
  double ceiling = HUGE_VAL;
  for (int n = kMaxVerifiedRows - 1; n > 0; --n) {
    if (timings_[n].freshness > 0.5) ceiling = std::min(ceiling, timings_[n].extra);
    extras_[n] = ceiling;
  }
  // A row that has not been timed is assumed to be cheap, so that it gets its turn.
  constexpr double kPriorRowCost = 0.04;
  constexpr double kLeastRowCost = 0.01;
  double slope = kPriorRowCost;
  for (int n = 1; n < kMaxVerifiedRows; ++n) {
    Timing& own = timings_[n];
    double estimate = extras_[n - 1] + slope;
    if (own.samples > 0) {
      move_towards(estimate, own.extra, own.extra < estimate ? 1 : own.freshness);
      slope = std::max(kPriorRowCost, estimate / n);
      // A few samples may all be outliers, so they go stale sooner.
      own.freshness *= 1 - std::max(kCostDecay, std::pow(0.25, own.samples) / 2);
    }
    extras_[n] = std::max(std::min(extras_[n], estimate), extras_[n - 1] + kLeastRowCost);
  }
}

}  // namespace kbit
