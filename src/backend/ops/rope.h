// Rotary position embeddings (RoPE; Su et al. 2021, "RoFormer").
#pragma once

#include "backend/attention.h"
#include "backend/ops/tensor.h"

namespace kbit {

/// Which values of a head rotate as a pair. With f frequencies, NeoX pairs (i, i + f), and the
/// interleaved style of GPT-J pairs (2i, 2i + 1).
enum class RopeStyle { neox, interleaved };

/// The inverse rotation is the backward pass of the forward one.
enum class RopeDirection { forward = 1, inverse = -1 };

struct Rope {
  /// Radians per position: [1, f], or for LongRoPE [2, f], with the second row for sequences longer
  /// than `switch_length`.
  Tensor frequencies;
  int switch_length = 0;
  /// Multiplies the cosines and sines.
  float magnitude = 1;
};

class RopeOps : public virtual TensorOps {
 public:
  /// [tokens, 2f]: the cosines of each token's f angles, and then their sines.
  virtual Tensor rope_table(const BatchLayout& layout, const Rope& rope);
  /// Rotates f pairs of values in every query head and key head of `qkv`, in place.
  virtual void apply_rope(const Tensor& qkv, const AttentionShape& shape, const Tensor& table,
                          RopeStyle style, RopeDirection direction);
};

}  // namespace kbit
