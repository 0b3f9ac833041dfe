// The matmul of a linear layer, with the norm before it and the epilogue after it.
#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "backend/activation.h"
#include "backend/matrix.h"
#include "backend/ops/norm.h"

namespace kbit {

/// One projection: y = gain * (x · matrixᵀ) + bias. A group is several projections of one input,
/// such as Q, K and V, whose results lie side by side.
struct Weights {
  std::shared_ptr<const Matrix> matrix;
  /// Each is [1, matrix->rows()], or absent.
  Tensor bias;
  Tensor gain;
};

/// The steps around a group's matmul, in their order. A back end may fuse them with it.
struct LinearOptions {
  /// Applied to the input, if present.
  const Norm* norm = nullptr;
  Activation activation = Activation::none;
  /// If set, the group is a gate and an up projection, and the result is `activation(gate) * up`:
  /// SwiGLU or GeGLU.
  bool gated = false;
  /// Unless 0, the result becomes `softcap * tanh(y / softcap)`.
  float softcap = 0;
  /// Added last, if present.
  Tensor residual;

  /// Whether there is an activation, a gate or a softcap.
  bool activates() const { return activation != Activation::none || gated || softcap != 0; }
};

class LinearOps : public NormOps {
 public:
  virtual Tensor linear(const Tensor& x, std::span<const Weights> group,
                        const LinearOptions& options) = 0;
  /// The input gradient of `linear` without options. The weights are frozen.
  virtual void linear_backward(const Tensor& dy, std::span<const Weights> group, const Tensor& dx,
                               Into into) = 0;

  /// Applies only the activation, the gate and the softcap of `options` to a group's result.
  virtual Tensor activate(const Tensor& y, const LinearOptions& options);
  virtual Tensor activate_backward(const Tensor& y, const LinearOptions& options, const Tensor& dy);
};

/// The number of columns that `linear` returns. Checks that the arguments' shapes agree.
std::int64_t linear_width(const Tensor& x, std::span<const Weights> group,
                          const LinearOptions& options);

}  // namespace kbit
