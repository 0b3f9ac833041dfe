// The operations of recurrent layers. backend/recurrent.h describes their arguments. A state's bits
// do not depend on where a sequence was cut into batches.
#pragma once

#include <utility>

#include "backend/ops/tensor.h"
#include "backend/recurrent.h"

namespace kbit {

/// The backward operations need whole sequences, and read no state.
class RecurrentOps : public virtual TensorOps {
 public:
  /// `x` and the result are [tokens, channels].
  virtual Tensor causal_conv(const Tensor& x, const ConvParams& params,
                             const RecurrentState& state);
  /// `x` matters only if there is an activation.
  virtual Tensor causal_conv_backward(const Tensor& x, const ConvParams& params,
                                      const Tensor& sequences, const Tensor& dy);

  /// Returns [tokens, value width].
  virtual Tensor scan(const Tensor& qkv, const Tensor& gates, const ScanParams& params,
                      const RecurrentState& state);
  /// Returns the gradients of `qkv` and of `gates`.
  virtual std::pair<Tensor, Tensor> scan_backward(const Tensor& qkv, const Tensor& gates,
                                                  const ScanParams& params, const Tensor& sequences,
                                                  const Tensor& dy);
};

}  // namespace kbit
