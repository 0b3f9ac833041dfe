#pragma once

#include "model/config.h"
#include "nn/rotary.h"

namespace kbit {

/// Reads `rope_parameters`, or the older `rope_theta` and `rope_scaling`.
RotarySpec read_rotary(const Config& config, int head_dim, int max_positions);

}  // namespace kbit
