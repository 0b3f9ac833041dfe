// What GRPO and RLOO share: rewards for each generation batch, the passes that score it, skipping
// the completions without signal, and PPO's clipped surrogate (Schulman et al., 2017).
#pragma once

#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "train/online/rollout_method.h"
#include "train/rewards/reward_models.h"
#include "train/rewards/reward_set.h"

namespace kbit::train {

/// The rewards of a generation batch. NaN stands for a reward of None.
struct Rewards {
  /// The unweighted rewards, as [function][completion], and each function's weight.
  std::vector<std::vector<double>> by_function;
  std::vector<double> weights;
  /// The weighted sums. One is NaN if no function gave a reward.
  std::vector<double> totals;
  /// The columns that the functions logged, for the terminal.
  std::vector<std::pair<std::string, std::vector<std::string>>> extras;
};

struct Advantages {
  /// One for each completion. NaN counts as 0.
  std::vector<double> values;
  /// The standard deviations that `frac_reward_zero_std` is taken from.
  std::vector<double> deviations;
};

class PolicyGradientMethod : public RolloutMethod {
 public:
  /// `default_group_size` applies without `--num-generations`.
  PolicyGradientMethod(const TrainOptions& options, int default_group_size);

  void accept_data(OpenedModel& opened, const TrainingData& data) override;
  bool needs_reference() const override { return beta() != 0; }
  void add_needs(const OpenedModel& opened, const TrainingPlan& plan,
                 MemoryNeeds& needs) const override;
  void add_settings(Settings& settings) const override;
  std::unique_ptr<BatchSource> batch_source(const MethodContext& context) override;

  double beta() const { return options().beta.value_or(0); }
  /// Whether the KL penalty is part of the reward, and not of the loss. If so, `advantages` gets
  /// sequences with their `old` and `reference` log-probabilities.
  virtual bool penalizes_rewards() const = 0;
  /// It may add to the generation batch's metrics.
  virtual Advantages advantages(GenerationBatch& generation, const Rewards& rewards) const = 0;
  /// Returns the factor of each rollout's loss, if a step had one per-device batch.
  virtual std::vector<double> loss_weights(const RolloutSlice& slice) const = 0;

 protected:
  double scoring_passes(const PassCosts& policy) const override;

 private:
  RewardModels reward_models_;
  RewardSet rewards_;
};

/// The bounds of the probability ratio ρ.
struct ClipRange {
  explicit ClipRange(const TrainOptions& options);

  double low;
  double high;
  /// An upper bound on the unclipped ρ, or infinity.
  double cap;
};

struct Surrogate {
  double loss = 0;
  /// The derivative of the loss by log ρ.
  double slope = 0;
  /// Whether a bound keeps ρ from falling or rising further.
  bool is_low_clipped = false;
  bool is_high_clipped = false;
};

/// Returns -min(min(ρ, cap)·A, clip(ρ, low, high)·A).
Surrogate clipped_surrogate(double ratio, double advantage, const ClipRange& range);

/// Returns the log-probabilities of the policy that sampled `sequence`, as the trainer computes
/// them.
inline std::span<const float> old_logprobs(const Sequence& sequence, const Outputs& outputs) {
  return sequence.old.empty() ? outputs.values : sequence.old;
}

/// Gathers the metrics that both losses have.
class SurrogateMetrics {
 public:
  /// `terms` has one entry for each token, or one for the whole sequence.
  void add(const Sequence& sequence, const Outputs& outputs, std::span<const Surrogate> terms);
  /// Returns the entropy, and the difference between the sampler's and the trainer's
  /// log-probabilities.
  Metrics token_metrics() const;
  Metrics clip_ratios() const;

 private:
  double tokens_ = 0;
  double entropy_ = 0;
  double difference_ = 0;
  double largest_difference_ = 0;
  double terms_ = 0;
  double low_ = 0;
  double high_ = 0;
  /// The least and the greatest clipped fraction of any sequence.
  double least_low_ = 1;
  double most_high_ = 0;
};

}  // namespace kbit::train
