// Estimates how long a training run will take, without loading its weights.
#pragma once

#include "model/adapter/peft_adapter.h"
#include "train/trainer.h"

namespace kbit::train {

/// Counts the run's multiply-adds, and times a few of each kind on `backend`. Loading, saving and
/// generating from eval prompts are left out.
double estimate_seconds(const TrainingPlan& plan, const LoadPlan& model, const AdapterPlan& adapter,
                        const MicroBatchLimits& limits, Backend& backend);

}  // namespace kbit::train
