#pragma once

#include "dist/transport.h"
#include "model/loading/plan.h"

namespace kbit::ranks {

/// Loads the plan's share, and does as rank 0's DriverDecoder says until that is destroyed.
void run_worker(Transport& transport, const LoadPlan& plan, Backend& backend);

}  // namespace kbit::ranks
