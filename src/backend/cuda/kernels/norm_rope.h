// The arguments of the kernels in norms.cu: norms, and the rotation that follows those of heads.
#pragma once

#include "backend/cuda/rows.h"

namespace kbit::cuda {

/// The variants of a norm's kernels, and with them their grids.
inline constexpr int kBlockForEachRow = 0;
inline constexpr int kWarpForEachHead = 1;

/// Normalizes `heads` runs of `cols` values in each row, each by itself. See Norm.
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
  /// So many zeros follow each row of `to`.
  int padding = 0;
  /// If present, it gets x itself.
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
  /// Null if there are none for long sequences.
  const float* long_frequencies;
  int switch_length;
  float magnitude;
  float* table;
  int tokens;
  int pairs;
};

/// Grid: a thread for each pair of each token, by a group of kHeads heads.
struct ApplyRope {
  static constexpr int kHeads = 4;
  Rows qkv;
  const float* table;
  int tokens;
  int heads;
  int head_dim;
  int pairs;
  bool is_interleaved;
  float direction;
};

}  // namespace kbit::cuda
