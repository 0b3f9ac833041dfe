// The task metric with which a training run ends.
#pragma once

#include <memory>
#include <optional>

#include "kbit/train.h"
#include "runtime/opened_model.h"
#include "train/eval/task_metric.h"
#include "train/memory.h"

namespace kbit::train {

/// Scores the finished adapter and its base on the held-out rows. Without `--metric` it does
/// nothing.
class HeldOutMetric {
 public:
  /// Throws an Error if the metrics cannot be computed. The arguments must outlive it.
  HeldOutMetric(const OpenedModel& opened, const TrainOptions& options, const ModelText& text,
                const Dataset& held_out);

  /// Returns `needs` with room for the KV cache.
  MemoryNeeds with_needs(MemoryNeeds needs) const;
  /// Sets the task metrics of `result`.
  void measure(Decoder& decoder, Compute compute, const std::shared_ptr<Adapter>& adapter,
               TrainResult& result) const;

 private:
  const OpenedModel& opened_;
  const TrainOptions& options_;
  std::optional<TaskMetric> task_;
};

}  // namespace kbit::train
