// The arguments of the kernels in offload.cu, which serve matrices that stay in host memory.
#pragma once

#include <cstdint>

#include "backend/cpu/packed_matrix.h"
#include "backend/cuda/rows.h"

namespace kbit::cuda {

/// A copy on the device of a matrix in one of the CPU's layouts (backend/cpu/packed_matrix.h), and
/// where its weights go. In a quantized layout,
///
///   weight = row scale · (scale · value(code) + offset).
struct StreamedMatrix {
  const std::byte* data;
  /// Each of these three may be null.
  const Float16* steps;
  const float* row_scales;
  /// The input that each column of codes multiplies.
  const std::int32_t* order;
  /// It has `padded_rows` rows of `blocks` whole blocks, and the padding becomes zero.
  Rows target;
  int padded_rows;
  int rows;
  int cols;
  int blocks;
  int panel_rows;
  /// What one row takes in a block: in all, and for its codes alone.
  int row_bytes;
  int code_bytes;
  cpu::Layout layout;
  /// The widths of the bit planes of the codes, and the groups in a block.
  int low_bits;
  int high_bits;
  int parts;
  bool has_offsets;
  /// Without a table, the value of a code is the code plus `values[0]`.
  bool has_table;
  float values[16];
};

/// Grid: in x a thread for each block of each padded row of the largest matrix, and in y the
/// matrices.
struct DequantizeStreamed {
  const StreamedMatrix* matrices;
};

/// Does nothing, and starts only when all earlier work has ended. Later kernels that start early
/// therefore see what that work, or the host, has written.
struct Fence {
  std::int64_t unused = 0;
};

}  // namespace kbit::cuda
