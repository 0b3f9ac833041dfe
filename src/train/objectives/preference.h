// What DPO and KTO share: log-ratios against the reference model, and metrics on them.
#pragma once

#include <algorithm>
#include <cmath>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "train/method.h"

namespace kbit::train {

/// TRL's 1e-6 is for full fine-tuning. LoRA needs a rate that is many times higher.
inline constexpr double kPreferenceLearningRate = 2e-5;

inline double sigmoid(double x) {
  return 1 / (1 + std::exp(-x));
}

/// Returns log σ(x), in a form that cannot overflow.
inline double log_sigmoid(double x) {
  return std::min(x, 0.0) - std::log1p(std::exp(-std::abs(x)));
}

/// Returns log policy(completion) - log reference(completion).
double log_ratio(const Sequence& sequence, const Outputs& outputs);

/// Returns `--beta`. Throws an Error unless it is positive.
double positive_beta(const TrainOptions& options);

/// TRL's metrics on the chosen and the rejected completions of a batch.
class PreferenceMetrics {
 public:
  explicit PreferenceMetrics(double beta) : beta_(beta) {}

  void add(const Sequence& sequence, const Outputs& outputs, bool is_chosen);
  const TokenMeans& chosen_tokens() const { return chosen_.tokens; }
  /// A side without any completion has no metrics.
  Metrics means() const;

 private:
  struct Side {
    double completions = 0;
    double logprobs = 0;
    double log_ratios = 0;
    TokenMeans tokens;
  };

  double beta_;
  Side chosen_;
  Side rejected_;
  TokenMeans all_tokens_;
};

/// Computes the reference log-probabilities of each group once, when it is first needed.
class ReferenceCache {
 public:
  explicit ReferenceCache(const MethodContext& context)
      : runner_(context.runner), reference_(context.reference) {}

  /// Returns an upper bound on the memory for the examples of `data`.
  static std::uint64_t bytes(const TrainingData& data);

  /// Sets Sequence::reference in all groups of `step`. A group is known by the address of its first
  /// example, and must have the same sequences each time.
  void fill(Step& step);

 private:
  MicroBatchRunner& runner_;
  const Adapter* reference_;
  std::unordered_map<const Example*, std::vector<std::vector<float>>> known_;
};

}  // namespace kbit::train
