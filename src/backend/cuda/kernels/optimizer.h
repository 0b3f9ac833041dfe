// The arguments of the kernels in optimizer.cu. A step computes, with a thread for each parameter:
//
//   g = gradient_scale · gradient + l2 · p
//   p = decay_factor · p - learning rate · direction(g, moments)
//
// A row of state covers 256 parameters: [moment][256] floats, or for each moment 256 codes and an
// absmax scale, as in the 8-bit optimizers of Dettmers et al. (2021).
#pragma once

#include "backend/cuda/rows.h"
#include "backend/optimizer.h"

namespace kbit::cuda {

/// Each block of any grid writes the sum over its part of the values.
struct SumSquares {
  const float* values;
  std::int64_t count;
  float* sums;
};

/// The two arrays of a quant::DynamicMap.
struct MomentMap {
  const float* values;
  const std::uint8_t* grid;
};

/// Grid: a block for each row of state.
struct Optimize {
  float* parameter;
  float* gradient;
  std::int64_t count;
  std::byte* state;
  std::int64_t row_bytes;
  int moments;
  MomentMap maps[kMaxMoments];
  OptimizerStep step;
};

}  // namespace kbit::cuda
