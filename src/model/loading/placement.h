// Applies a Placement to a load plan, and counts the memory that this moves.
#pragma once

#include <cstdint>

#include "backend/backend.h"
#include "kbit/placement.h"
#include "model/loading/plan.h"

namespace kbit {

/// Marks the matrices that stay in host memory, in place of any earlier placement. The LM head,
/// norms, routers and other tiny gates stay on the GPU. The embedding of a split model stays in its
/// file.
void place(LoadPlan& plan, const Placement& placement);

/// The host memory that a module's offloaded matrices take, and that of all modules.
std::uint64_t offloaded_bytes(const LoadPlan& plan, const ModulePlan& module,
                              const Backend& backend);
std::uint64_t offloaded_bytes(const LoadPlan& plan, const Backend& backend);

/// The GPU's workspace for streaming those matrices.
std::uint64_t streaming_bytes(const LoadPlan& plan, const Backend& backend);

}  // namespace kbit
