#pragma once

#include "model/loading/plan.h"

namespace kbit {

/// Warns if a checkpoint that is saved by this plan will not simply run in transformers.
void warn_of_limits_in_transformers(const LoadPlan& plan);

}  // namespace kbit
