// Activation functions and the softcap, with their derivatives.
#pragma once

#include "backend/cuda/kernels/elementwise.h"
#include "backend/cuda/kernels/reduce.h"

namespace kbit::cuda {

inline constexpr float kLog2E = 1.4426950408889634F;

struct WithDerivative {
  float value;
  float derivative;
};

KBIT_DEVICE WithDerivative activated(Activation activation, float x) {
  if (activation == Activation::none) return {x, 1};
  if (activation == Activation::relu2) return {x < 0 ? 0 : x * x, x < 0 ? 0 : 2 * x};
  const bool is_gelu = activation == Activation::gelu;
  const float linear = is_gelu ? static_cast<float>(kGeluLinear) : 1;
  const float cubic = is_gelu ? static_cast<float>(kGeluCubic) * x * x : 0;
  const float sigmoid = 1 / (1 + quick_exp2(-kLog2E * x * (linear + cubic)));
  if (activation == Activation::sigmoid) return {sigmoid, sigmoid * (1 - sigmoid)};
  return {x * sigmoid, sigmoid + x * sigmoid * (1 - sigmoid) * (linear + 3 * cubic)};
}

KBIT_DEVICE WithDerivative apply_softcap(float x, float softcap) {
  if (softcap == 0) return {x, 1};
  const float squeezed = tanhf(x / softcap);
  return {softcap * squeezed, 1 - squeezed * squeezed};
}

/// Applies the epilogue, without its residual. `up` counts only if there is a gate.
KBIT_DEVICE float apply_epilogue(const Epilogue& steps, float product, float up) {
  return apply_softcap(activated(steps.activation, product).value * (steps.gated ? up : 1),
                       steps.softcap)
      .value;
}

}  // namespace kbit::cuda
