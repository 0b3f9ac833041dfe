// `linear` fused with LoRA: one form that can be trained, and one that serves many adapters in a
// batch. src/ops/linear.h chooses among these and the unfused operations.
#pragma once

#include <cstdint>
#include <functional>
#include <span>

#include "backend/ops/linear.h"

namespace kbit {

/// Adds scale * dropout(x) · aᵀ · bᵀ to a group's result, from `column` on.
struct LoraFactors {
  /// [rank, inputs] and [outputs, rank]
  Tensor a;
  Tensor b;
  float scale = 1;
  float dropout = 0;
  std::uint64_t dropout_key = 0;
  std::int64_t column = 0;
  /// The backward pass adds to each of these gradients that is present.
  Tensor a_gradient;
  Tensor b_gradient;
};

/// A frozen adapter's factors for one matrix, in the layout of the back end that packed them.
struct PackedLora {
  Tensor a;
  Tensor b;
  int rank = 0;
  float scale = 1;
};

/// Adds scale * x · aᵀ · bᵀ to some rows of the result of a group's projection number `part`.
struct LoraSegment {
  const PackedLora* factors;
  int part;
  std::int64_t first_row;
  std::int64_t rows;
};

/// The backward pass of `lora_linear`, apart from its residual. `dx` may be absent.
using LinearBackward = std::function<void(const Tensor& dy, const Tensor& dx, Into into)>;

class LoraOps : public virtual LinearOps {
 public:
  /// Whether to call `lora_linear` for this group, with terms of up to this rank. `is_packed` says
  /// that `multi_lora_linear` could serve too.
  virtual bool fuses_lora(std::span<const Weights> /*group*/, std::int64_t /*rank*/,
                          bool /*is_packed*/) const {
    return false;
  }
  /// As `linear`, with at most one term for each projection. Sets `backward`, unless that is null.
  /// Call it only where `fuses_lora` says so. Its fallback needs the tape, and is in
  /// src/ops/lora.h.
  virtual Tensor lora_linear(const Tensor& x, std::span<const Weights> group,
                             std::span<const LoraFactors> terms, const LinearOptions& options,
                             LinearBackward* backward);

  /// `a` is [rank, inputs] and `b` is [outputs, rank]. The fallback keeps them as they are, and a
  /// back end with another layout overrides `multi_lora_linear` too.
  virtual PackedLora pack_lora(const Tensor& a, const Tensor& b, float scale);
  /// As `linear`, where rows differ in their adapters: one base matmul, and then each segment's
  /// update. The segments come in the order of their rows. A projection with an update has no gain.
  virtual Tensor multi_lora_linear(const Tensor& x, std::span<const Weights> group,
                                   std::span<const LoraSegment> updates,
                                   const LinearOptions& options);
};

}  // namespace kbit
