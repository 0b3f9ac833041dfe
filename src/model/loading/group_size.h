#pragma once

#include <optional>

#include "model/loading/plan.h"

namespace kbit {

/// Gives a plan's W4A16 modules one group size that divides all of their widths, since vLLM loads
/// no partial groups. It is `asked`, or else the largest of 128, 64 and 32 that does. A module
/// whose width is not a multiple of 32 is left unquantized, with a warning.
void settle_group_size(LoadPlan& plan, std::optional<int> asked);

}  // namespace kbit
