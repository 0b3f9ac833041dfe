// The arguments of the optimizer's kernel.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backend/optimizer.h"

namespace kbit::cpu {

/// The tables of a quant::DynamicMap.
struct MomentMap {
  const float* values;
  const std::uint8_t* grid;
};

/// Up to kStateBlock parameters, and their row of the state.
struct OptimizerBlock {
  const OptimizerStep* step;
  int moments;
  /// One for each moment, if the state has 8 bits.
  const MomentMap* maps;
  float* parameters;
  float* gradients;
  int count;
  std::byte* state;
};

}  // namespace kbit::cpu
