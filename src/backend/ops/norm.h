// RMSNorm, LayerNorm and QK-norm.
#pragma once

#include "backend/attention.h"
#include "backend/ops/tensor.h"

namespace kbit {

/// Without a bias this is RMSNorm: y = weight * x / sqrt(mean(x²) + epsilon), for each row. With
/// one it is LayerNorm: the row's mean is subtracted first, and the bias is added last.
struct Norm {
  /// [1, cols]
  Tensor weight;
  float epsilon = 0;
  Tensor bias;
};

class NormOps : public virtual TensorOps {
 public:
  virtual Tensor normalize(const Tensor& x, const Norm& norm);
  virtual Tensor normalize_backward(const Tensor& x, const Norm& norm, const Tensor& dy);

  /// Normalizes each query head and each key head of `qkv` by itself, in place.
  virtual void qk_norm(const Tensor& qkv, const AttentionShape& shape, const Norm& queries,
                       const Norm& keys);
  /// Works in place on `dy`. `qkv` is the input of `qk_norm`, from before it was overwritten.
  virtual void qk_norm_backward(const Tensor& qkv, const AttentionShape& shape, const Norm& queries,
                                const Norm& keys, const Tensor& dy);
};

}  // namespace kbit
