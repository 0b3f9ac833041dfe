// The arguments of the kernels in norm_rope.cu, on row-major matrices with a row for each token:
//
//   RMSNorm     y = weight · x / √(mean(x²) + ε)                        (Zhang and Sennrich, 2019)
//   LayerNorm   y = weight · (x - mean(x)) / √(var(x) + ε) + bias       (Ba et al., 2016)
//   RoPE        (a, b) = (a cos θ - b sin θ, b cos θ + a sin θ)         (Su et al., 2021)
//
// QK-norm is a norm over each head by itself. RoPE's table is [tokens][cosines, then sines], with θ
// = position · frequency.
#pragma once

#include "backend/cuda/rows.h"

namespace kbit::cuda {

/// The variants of a norm's kernels, and with them their grids.
inline constexpr int kBlockForEachRow = 0;
inline constexpr int kWarpForEachHead = 1;

/// Normalizes `heads` runs of `cols` values in each row, each by itself. A bias makes it LayerNorm.
struct NormSpan {
  Rows weight;
  Rows bias;
  float epsilon;
  int rows;
  int cols;
  int heads = 1;
};

struct Normalize {
  Rows x;
  Rows to;
  NormSpan norm;
  /// The number of zeros that follow each row of `to`.
  int padding = 0;
  /// If present, this receives a copy of x.
  Rows copy;
};

/// to = the gradient of x + plus
struct NormalizeBackward {
  Rows x;
  Rows dy;
  Rows to;
  NormSpan norm;
  Rows plus;
};

/// Grid: a thread for each pair of each token.
struct RopeTable {
  const std::int32_t* positions;
  const std::int32_t* lengths;
  const float* frequencies;
  /// LongRoPE's frequencies for sequences longer than `switch_length`, or null.
  const float* long_frequencies;
  int switch_length;
  float magnitude;
  float* table;
  int tokens;
  int pairs;
  /// These two are as in Rope.
  float query_growth;
  int query_period;
};

/// What RopeTable has written, and how to apply it.
struct RopeAngles {
  struct Pair {
    float first;
    float second;
  };

  const float* table;
  int pairs;
  bool is_interleaved;
  float direction;
  /// How many heads, from the first, are multiplied by the factor that ends each row of the table.
  /// With 0, the table has no such column.
  int scaled_heads;

  /// The column of a pair's first value in its head, and the distance to its second.
  constexpr int column(int pair) const { return is_interleaved ? 2 * pair : pair; }
  constexpr int distance() const { return is_interleaved ? 1 : pairs; }

  constexpr Pair rotated(Pair x, int token, int head, int pair) const {
    const float* row = table + std::int64_t{token} * (2 * pairs + (scaled_heads != 0 ? 1 : 0));
    const float cosine = row[pair];
    const float sine = row[pairs + pair] * direction;
    const float factor = head < scaled_heads ? row[2 * pairs] : 1;
    return {(x.first * cosine - x.second * sine) * factor,
            (x.second * cosine + x.first * sine) * factor};
  }
};

/// Grid: a thread for each pair of each token, by a group of kHeads heads.
struct ApplyRope {
  static constexpr int kHeads = 4;
  Rows qkv;
  RopeAngles angles;
  int tokens;
  int heads;
  int head_dim;
};

}  // namespace kbit::cuda
