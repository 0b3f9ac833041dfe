#pragma once

#include "dist/transport.h"
#include "model/loading/plan.h"

namespace kbit::ranks {

/// Loads the plan's share, and does as rank 0's LeadingDecoder says until that is destroyed.
void follow_decoder(Transport& transport, const LoadPlan& plan, Backend& backend);

}  // namespace kbit::ranks
