// Gates whose two inputs come from different places, and the rearrangement of columns.
#pragma once

#include <utility>

#include "backend/activation.h"
#include "backend/ops/tensor.h"

namespace kbit {

class GateOps : public virtual TensorOps {
 public:
  /// x * activation(gates). `gates` may have fewer columns, such as one for each head or a single
  /// one. Each then applies to an equal run of the columns of `x`.
  virtual Tensor gate(const Tensor& x, const Tensor& gates, Activation activation);
  /// Returns the gradients of `x` and of `gates`.
  virtual std::pair<Tensor, Tensor> gate_backward(const Tensor& x, const Tensor& gates,
                                                  Activation activation, const Tensor& dy);

  /// Column i of the result is column `columns[i]` of `x`, or zero where that is negative.
  /// `columns` is [n, 1] int32.
  virtual Tensor gather_columns(const Tensor& x, const Tensor& columns);
  /// `cols` is the width of the forward operation's input. No column may be gathered twice.
  virtual Tensor gather_columns_backward(const Tensor& dy, const Tensor& columns,
                                         std::int64_t cols);
};

}  // namespace kbit
