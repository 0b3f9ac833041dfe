#pragma once

#include <cstdint>
#include <span>

#include "backend/ops/tensor.h"

namespace kbit {

struct OptimizerStep;

class OptimizerOps : public virtual TensorOps {
 public:
  /// The sum over all the tensors, which gives the global gradient norm.
  virtual double sum_of_squares(std::span<const Tensor> tensors);
  /// Updates the blocks of `parameter` that have a row in `state`, from `first_block` on, and
  /// zeroes their gradients. backend/optimizer.h gives the rules and the layout of the state.
  virtual void optimize(const Tensor& parameter, const Tensor& gradient, std::int64_t first_block,
                        const Tensor& state, const OptimizerStep& step);
};

}  // namespace kbit
