// Rotary position embeddings (RoPE; Su et al. 2021, "RoFormer").
#pragma once

#include <cstdint>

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
  /// Unless `query_period` is 0, the rotated values of a query at position p are also multiplied by
  /// 1 + query_growth * ln(1 + floor(p / query_period)).
  float query_growth = 0;
  int query_period = 0;

  std::int64_t table_width() const { return 2 * frequencies.cols() + (query_period != 0 ? 1 : 0); }
};

class RopeOps : public virtual TensorOps {
 public:
  /// [tokens, 2f]: the cosines of each token's f angles, and then their sines. If the queries are
  /// scaled, one more column holds their factor.
  virtual Tensor rope_table(const BatchLayout& layout, const Rope& rope);
  /// Rotates f pairs of values in every query head and key head of `qkv`, in place.
  virtual void apply_rope(const Tensor& qkv, const AttentionShape& shape, const Tensor& table,
                          RopeStyle style, RopeDirection direction);
};

}  // namespace kbit
