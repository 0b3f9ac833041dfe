#pragma once

#include <memory>

#include "train/method.h"
#include "train/online/rollout_source.h"

namespace kbit::train {

/// What the methods that train on their own completions share: rows of prompts, the schedule, the
/// memory plan, the time estimate and a batch source.
class RolloutMethod : public Method {
 public:
  /// The sizes are the completions of each prompt, in training and in evaluation. Throws an Error
  /// if a sampling option is out of range.
  RolloutMethod(const TrainOptions& options, int group_size, int held_out_group_size);

  void choose_rows(const OpenedModel& opened, DataOptions& rows) const override;
  void accept_data(OpenedModel& opened, const TrainingData& data) override;
  BatchPlan plan_batches(const Dataset& data, const BatchOptions& batches) const override;
  void add_needs(const OpenedModel& opened, const TrainingPlan& plan,
                 MemoryNeeds& needs) const override;
  void add_settings(Settings& settings) const override;
  /// The completions' lengths are unknown, so this assumes that all reach the limit.
  double estimate_seconds(const TrainingPlan& plan, const PassCosts& costs) const override;
  std::unique_ptr<BatchSource> batch_source(const MethodContext& context) override;

 protected:
  /// It is complete once the data has been accepted.
  const RolloutSource::Settings& source_settings() const { return settings_; }
  /// The forward passes without a tape that each sampled token takes, for the time estimate.
  virtual double scoring_passes(const PassCosts& /*policy*/) const { return 0; }

 private:
  RolloutSource::Settings settings_;
  int longest_prompt_ = 0;
  bool is_gpu_ = false;
};

}  // namespace kbit::train
