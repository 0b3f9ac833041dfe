// Mixture of experts (MoE): top-k routing, the grouped matmul, and combining the experts' outputs.
#pragma once

#include <span>
#include <utility>
#include <vector>

#include "backend/ops/linear.h"

namespace kbit {

/// Each token's experts and their routing weights, largest first. Both are [tokens, top_k].
struct Routing {
  Tensor experts;
  Tensor weights;
};

class MoeOps : public virtual LinearOps {
 public:
  /// Keeps the `top_k` largest probabilities of each row's softmax, preferring the lower index on a
  /// tie. With `renormalize`, they are scaled to sum to 1.
  virtual Routing moe_route(const Tensor& logits, int top_k, bool renormalize);
  virtual Tensor moe_route_backward(const Tensor& logits, const Routing& routing, bool renormalize,
                                    const Tensor& dy);

  /// As `linear` without a residual, with one row for each entry of `choices`, computed by the
  /// group of that number. All groups have the same shapes. `x` has a row for each entry of
  /// `choices`, or one for each of its rows.
  virtual Tensor grouped_linear(const Tensor& x, const Tensor& choices,
                                std::span<const std::vector<Weights>> groups,
                                const LinearOptions& options);

  /// Sums each token's `top_k` rows of `y`, times its routing `weights`, and adds its `residual`,
  /// which may be absent.
  virtual Tensor moe_combine(const Tensor& y, const Tensor& weights, const Tensor& residual);
  /// Returns the gradients of `y` and of `weights`.
  virtual std::pair<Tensor, Tensor> moe_combine_backward(const Tensor& y, const Tensor& weights,
                                                         const Tensor& dy);
};

}  // namespace kbit
