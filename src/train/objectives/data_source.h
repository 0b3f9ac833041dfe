// The BatchSource of the methods that train on the data's own sequences.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "train/objective.h"
#include "train/training_plan.h"

namespace kbit::train {

class DataSource : public BatchSource {
 public:
  /// `plan` must outlive it.
  explicit DataSource(const TrainingPlan& plan) : plan_(plan) {}

  Step step(std::int64_t index) override;
  /// All held-out groups form one batch, so that their metrics are exact means.
  Step held_out(std::int64_t steps) override;

 protected:
  const TrainingPlan& plan() const { return plan_; }
  /// By default, the sequences have the data's labels. The loss is the mean over each batch's
  /// groups and then over the batches, as in transformers' Trainer.
  virtual Step make_step(const Dataset& data, std::span<const BatchIndices> batches);

 private:
  const TrainingPlan& plan_;
};

/// Returns the indices of `count` groups as one batch.
BatchIndices whole_batch(size_t count);
/// Returns some groups of `data` with its labels. A pair's margin is its first sequence's label.
std::vector<Group> groups_of_data(const Dataset& data, const BatchIndices& indices);

}  // namespace kbit::train
