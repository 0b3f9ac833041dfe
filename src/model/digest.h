#pragma once

#include <cstdint>
#include <span>

#include "model/loading/plan.h"

namespace kbit {

std::uint64_t mixed_with(std::uint64_t digest, std::span<const std::byte> bytes);

/// Of how each module is stored, and of its first values: enough to tell a fine-tune from its base.
/// Training checkpoints record it.
std::uint64_t model_digest(const LoadPlan& plan);

}  // namespace kbit
