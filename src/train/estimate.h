// Estimates how long a training run will take, without loading its weights.
#pragma once

#include "model/adapter/peft_adapter.h"
#include "train/trainer.h"

namespace kbit::train {

/// Counts the run's FLOPs, and times a sample of each kind of matmul on `backend`. Loading, saving
/// and sample answers are left out.
double estimate_seconds(const TrainingPlan& plan, const LoadPlan& model, const AdapterPlan& adapter,
                        const MicroBatchLimits& limits, Backend& backend);

}  // namespace kbit::train
