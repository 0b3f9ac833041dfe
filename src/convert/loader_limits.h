#pragma once

#include "model/loading/plan.h"

namespace kbit {

/// Warns about whatever transformers or vLLM cannot load or run in a checkpoint of this plan.
void warn_of_limits_in_loaders(const LoadPlan& plan);

}  // namespace kbit
