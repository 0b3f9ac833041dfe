// Decides after which steps a run logs, evaluates and saves a checkpoint.
#pragma once

#include <cstdint>

#include "kbit/train.h"
#include "train/data/batches.h"

namespace kbit::train {

class EvalSaveSchedule {
 public:
  /// Throws an Error for an unknown strategy, or steps that are neither an integer nor below 1.
  EvalSaveSchedule(const TrainOptions& options, const BatchPlan& batches, bool has_held_out);

  bool logs(std::int64_t step) const;
  bool evaluates(std::int64_t step) const;
  bool saves(std::int64_t step, double seconds_since_saving) const;
  /// Whether a step that has the best held-out score so far is saved.
  bool keeps_best(std::int64_t step) const;
  std::int64_t evaluations() const;
  /// Returns how many of the newest checkpoints to keep, or 0 for all.
  int checkpoint_limit() const { return checkpoint_limit_; }
  /// Whether the result is the best adapter, and not the last.
  bool ends_with_best() const { return needs_best_; }
  /// The evaluations without a new best that end the run, or 0.
  int patience() const { return patience_; }

 private:
  bool is_due(std::int64_t step, std::int64_t interval) const;

  std::int64_t last_step_;
  bool logs_first_step_;
  // The intervals are in steps, and 0 means never.
  std::int64_t logging_ = 0;
  std::int64_t evaluating_ = 0;
  std::int64_t saving_ = 0;
  bool saves_by_the_clock_ = false;
  int patience_;
  bool needs_best_;
  int checkpoint_limit_ = 0;
};

}  // namespace kbit::train
