#pragma once

#include <cstdint>
#include <span>

#include "model/loading/plan.h"

namespace kbit {

std::uint64_t mixed_with(std::uint64_t digest, std::span<const std::byte> bytes);

/// A hash of each module's storage format and first values, which is enough to tell a fine-tune
/// from its base. Training checkpoints record it.
std::uint64_t model_digest(const LoadPlan& plan);

}  // namespace kbit
