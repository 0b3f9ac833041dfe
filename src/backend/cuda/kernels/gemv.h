// The arguments of the GEMV kernels in gemv.cu, which multiply small batches by packed weights and
// dequantize in registers. Larger batches dequantize to memory, and take cuBLASLt's GEMM.
//
//   y[rows][outputs] = epilogue(gain · (x[rows][cols] · Wᵀ) + bias + LoRA update)
//
// W is up to three matrices side by side, in the layouts of packed_matrix.h. A thread block
// computes 32 rows of W. Its warps divide the columns, and add their partial sums in a fixed order.
#pragma once

#include "backend/cuda/kernels/elementwise.h"
#include "backend/cuda/kernels/weights.h"

namespace kbit::cuda {

/// One matrix of a group. Its result is gain * (x · matrixᵀ) + bias + middle · lora_bᵀ.
struct Part {
  PackedMatrix matrix;
  const float* bias = nullptr;
  const float* gain = nullptr;
  /// LoRA's B, [rows, rank]. It is multiplied by the columns of GemvArgs::middle from
  /// `middle_column` on.
  const float* lora_b = nullptr;
  int rank = 0;
  int middle_column = 0;
};

/// An MMA takes eight tokens, and a thread block one or four such sets.
inline constexpr int kMmaTokens = 8;
inline constexpr int kMaxGemvTokens = 32;

/// Rows of the result that one block computes with one expert.
struct ExpertRows {
  int expert;
  int count;
  int rows[kMaxGemvTokens];
};

/// A block computes a unit: two panels of one part, or with a gate the same panel of both.
struct GemvArgs {
  static constexpr bool kStartsEarly = true;

  /// x is padded with zeros to the end of the last tile.
  Rows x;
  int cols;
  /// If present, these multiply the rows of x.
  const float* token_scales;
  Rows middle;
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

/// The GEMV on tensor cores. All parts have one layout and code book. x has 16 bits, and is in the
/// order of their columns. Grid: sets of tokens, or ExpertRows, by units.
struct TensorCoreGemv : GemvArgs {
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

/// Fills GemvArgs::middle with scale * x · aᵀ for each term, side by side. Grid: its columns by
/// tokens.
struct LoraShrink {
  struct Term {
    Rows a;
    int rank;
    float scale;
  };
  Rows x;
  int cols;
  Rows middle;
  Term terms[kMaxParts];
};

}  // namespace kbit::cuda
