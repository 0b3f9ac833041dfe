// The arguments of the kernels in gate.cu. With `run` values of x for each gate:
//
//   gate      y[i] = x[i] · activation(gates[i / run])
//   gather    y[row][i] = x[row][columns[i]], or 0 where that is negative
#pragma once

#include <cstdint>

#include "backend/activation.h"

namespace kbit::cuda {

/// Grid: a thread for each of the `count` values.
struct ApplyGate {
  const float* x;
  const float* gates;
  float* y;
  std::int64_t count;
  int run;
  Activation activation;
};

/// The gradient of `count` gates. Grid: a warp for each, or in variant kThreadForEachGate a thread.
struct GateGradient {
  const float* x;
  const float* gates;
  const float* dy;
  float* d_gates;
  std::int64_t count;
  int run;
  Activation activation;
};

inline constexpr int kThreadForEachGate = 1;

/// Grid: a thread for each value of `gathered`.
struct GatherColumns {
  float* whole;
  float* gathered;
  const std::int32_t* columns;
  int rows;
  int whole_cols;
  int gathered_cols;
  /// Copies from `gathered` to `whole` instead.
  bool scatters;
};

}  // namespace kbit::cuda
