#pragma once

#include <cstdint>

#include "train/data/batches.h"
#include "train/data/dataset.h"
#include "train/eval_save_schedule.h"
#include "train/optim/lr_schedule.h"

namespace kbit::train {

/// The data, batches and schedules of a run, all known before any weights are read.
struct TrainingPlan {
  TrainingData data;
  BatchPlan batches;
  LrSchedule schedule;
  EvalSaveSchedule intervals;
  std::uint64_t seed;
  bool has_dropout = true;
};

}  // namespace kbit::train
