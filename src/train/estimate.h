// How long a run will take, without its weights.
#pragma once

#include "model/adapter/peft_adapter.h"
#include "train/trainer.h"

namespace kbit::train {

/// Counts the run's arithmetic, and times a little of each kind on `backend`. Loading, saving and
/// sample answers are left out.
double estimate_seconds(const Course& course, const LoadPlan& model, const AdapterPlan& adapter,
                        const PassLimits& limits, Backend& backend);

}  // namespace kbit::train
