#pragma once

#include "dist/transport.h"
#include "model/loading/plan.h"

namespace kbit::ranks {

/// Loads the plan's shard, and executes the commands of rank 0's DriverDecoder until it is
/// destroyed.
void run_worker(Transport& transport, const LoadPlan& plan, Backend& backend);

}  // namespace kbit::ranks
