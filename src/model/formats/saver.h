#pragma once

#include <cstdint>

#include "model/loading/module_reader.h"

namespace kbit {

/// Saves the plan's modules as safetensors files in `folder`. Returns the bytes of their tensors.
std::uint64_t save_weights(const LoadPlan& plan, ModuleReader& reader, const fs::path& folder,
                           std::uint64_t max_shard_bytes);

/// Writes config.json: `original`, changed to describe what `save_weights` wrote.
void save_config(const LoadPlan& plan, const Config& original, const fs::path& folder);

}  // namespace kbit
