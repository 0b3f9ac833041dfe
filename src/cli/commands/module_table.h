#pragma once

#include <span>
#include <string>

#include "kbit/checkpoint.h"

namespace kbit::cli {

/// Formats how each module is stored, and why. With `fold`, modules that differ only in their layer
/// share a row, such as `model.layers.{0,2-29}.mlp.up_proj`, whose size is their sum.
std::string module_table(std::span<const ModuleInfo> modules, bool fold);

}  // namespace kbit::cli
