#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "train/online/policy_gradient.h"

namespace kbit::train {

/// Rollouts whose labels are advantages. A completion whose loss has no gradient gets no pass,
/// though its tokens still count in the divisor.
class RewardedRolloutSource final : public RolloutSource {
 public:
  /// `options`, `method` and `functions` must outlive it.
  RewardedRolloutSource(const TrainOptions& options, const MethodContext& context,
                        const Settings& settings, const PolicyGradientMethod& method,
                        const RewardSet& functions);

  void save(const fs::path& checkpoint, std::int64_t steps) const override;
  void restore(const fs::path& checkpoint, std::int64_t steps) override;
  void finish() override;

 private:
  void label(GenerationBatch& generation) override;
  GroupBatch batch_of(std::span<const RolloutSlice> slices) const override;

  /// Calls the reward functions, and adds their metrics.
  Rewards reward(GenerationBatch& generation) const;
  /// Sets `field` to the log-probabilities under `adapter`, for the rollouts that are not skipped.
  void score(GenerationBatch& generation, const Adapter* adapter,
             std::vector<float> Sequence::* field) const;
  /// Shows the first group with signal, or else the first of all, and warns if none ever had any.
  void report(const GenerationBatch& generation, const Rewards& rewards);

  const TrainOptions& options_;
  const PolicyGradientMethod& method_;
  const RewardSet& functions_;
  /// Whether the rewards have differed within any group of the run that is trained on.
  bool has_signal_ = false;
  std::int64_t silent_groups_ = 0;
};

}  // namespace kbit::train
