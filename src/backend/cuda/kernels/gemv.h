// The arguments of the GEMV kernels in gemv.cu, which multiply small batches by packed weights and
// dequantize in registers. Larger batches dequantize to memory, and take cuBLASLt's GEMM.
//
//   y[rows][outputs] = epilogue(gain · (x[rows][cols] · Wᵀ) + bias + LoRA update)
//
// W is up to three matrices side by side, in the layouts of packed_matrix.h. A unit is 32 rows of
// W. The warps of a unit divide its columns, and add their partial sums in a fixed order.
#pragma once

#include "backend/cuda/kernels/elementwise.h"
#include "backend/cuda/kernels/weights.h"

namespace kbit::cuda {

/// One matrix of a group. Its result is gain * (x · matrixᵀ) + bias + its LoRA update.
struct Part {
  PackedMatrix matrix;
  const float* bias = nullptr;
  const float* gain = nullptr;
  /// Its place in the whole group, of which a launch may take only some.
  int number = 0;
};

/// The first half of each token's LoRA update to each part, which LoraShrink writes.
struct ShrunkRows {
  /// What `middle` is to be multiplied by: B, which is [outputs, rank]. Rank 0 means no update.
  struct alignas(16) Expansion {
    const float* b;
    int rank;
  };
  /// [token][kMaxParts], or null without any adapter.
  Expansion* expansions = nullptr;
  /// [token][kMaxParts][max_rank]: scale * x · Aᵀ
  float* middle = nullptr;
  int max_rank = 0;
};

/// An MMA takes eight tokens, and a thread block one, two or four such sets.
inline constexpr int kMmaTokens = 8;
inline constexpr int kMaxGemvTokens = 32;

/// Rows of the result that one block computes with one expert.
struct ExpertRows {
  int expert;
  int count;
  int rows[kMaxGemvTokens];
};

/// A unit is two panels of one part, or with a gate the same panel of both.
struct GemvArgs {
  static constexpr bool kStartsEarly = true;

  Rows x;
  int cols;
  /// If present, these multiply the rows of x.
  const float* token_scales;
  ShrunkRows lora;
  Rows y;
  int rows;
  Epilogue steps;

  /// For MoE: each expert's parts, which take the place of `parts`.
  const Part* expert_parts;
  /// The distance between the first parts of two experts.
  int expert_stride;
  /// This many consecutive rows of y use each row of x.
  int rows_per_input = 1;
  /// For MoE: TensorCoreGemv reads `expert_rows`, and the other kernels read each row's expert from
  /// `choices`.
  const ExpertRows* expert_rows;
  const std::int32_t* choices;

  /// For TensorCoreGemv: the RMSNorm of a staged input, if it has one.
  const float* norm_weight = nullptr;
  float epsilon = 0;
  /// For TensorCoreGemv: the units of the launch, and those of a block, which are a power of two.
  int units = 0;
  int block_units = 1;
  /// The tiles of each panel that it moves to the L2 cache while the previous kernel still runs.
  int prefetch_tiles = 0;

  int part_count;
  Part parts[kMaxParts];

  constexpr const Part* parts_of(int expert) const {
    return expert_parts != nullptr ? expert_parts + expert * expert_stride : parts;
  }
  constexpr int expert_of(int y_row) const { return choices != nullptr ? choices[y_row] : 0; }
};

constexpr int units_of(int rows, bool gated) {
  const int unit_rows = gated ? kPanelRows : 2 * kPanelRows;
  return (rows + unit_rows - 1) / unit_rows;
}

/// The GEMV on tensor cores. All parts have one layout and code book. x is in the order of their
/// columns, and padded with zeros to the end of the last tile. Grid: sets of tokens, or ExpertRows,
/// by blocks of units.
///
/// x has 16 bits, or is float32 if `stages` says so. Each block then applies the RMSNorm, if there
/// is one, and rounds x to bfloat16 in its shared memory, which saves a launch.
struct TensorCoreGemv : GemvArgs {
  static constexpr int kMaxBlockUnits = 8;
  static constexpr int kMaxStagedTokens = 4;
  /// The padding of a staged row, which moves the next one to other shared-memory banks.
  static constexpr int kStagedPadding = 32;
  static constexpr int kMaxStagedValues = 28672 + kMaxStagedTokens * kStagedPadding;

  static constexpr bool stages(int tokens, int cols) {
    return tokens <= kMaxStagedTokens && cols % kTileCols == 0 &&
           tokens * (cols + kStagedPadding) <= kMaxStagedValues;
  }
  static constexpr int variant(Layout layout, DType half, int tokens) {
    return (static_cast<int>(layout) * 2 + (half == DType::float16 ? 1 : 0)) * 100 + tokens;
  }
};

/// Copies the input of each row of y, and its token scale, in the order of the columns of that
/// row's first part. Grid: a thread for every eight values of `to`.
struct PermuteInputs {
  Rows to;
  float* token_scales;
  GemvArgs gemv;
};

/// The GEMV in float32, for parts of any layouts. x needs no padding. Grid: rows of y by units.
struct Float32Gemv : GemvArgs {};

/// Fills `shrunk` for the tokens from `first_row` on, each with the adapter of its segment. Grid:
/// ranks, by tokens, by parts.
struct LoraShrink {
  static constexpr int kMaxSegments = 8;

  /// A is [rank, cols].
  struct Term {
    const float* a;
    const float* b;
    int rank;
    float scale;
  };
  struct Segment {
    int first_row;
    int rows;
    Term terms[kMaxParts];
  };

  Rows x;
  int cols;
  /// If present, x first passes through this RMSNorm.
  Rows norm_weight;
  float epsilon;
  int first_row;
  ShrunkRows shrunk;
  Segment segments[kMaxSegments];
};

}  // namespace kbit::cuda
