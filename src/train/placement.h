#pragma once

#include "runtime/opened_model.h"
#include "train/memory.h"

namespace kbit::train {

/// Plans training under both of the model's budgets, and applies its placement to `model`. A GPU
/// that is too small moves saved activations to the host, then a teacher's weights, and then the
/// model's own. If nothing fits, the plan shows what is missing.
TrainingMemory place_for_training(const OpenedModel& opened, LoadPlan& model,
                                  const MemoryNeeds& needs);

}  // namespace kbit::train
