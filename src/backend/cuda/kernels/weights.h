// The arguments of the kernels in weights.cu, which quantize weights, pack them into the layouts of
// packed_matrix.h, and dequantize them.
#pragma once

#include "backend/cuda/kernels/packed_matrix.h"
#include "quant/code_book.h"

namespace kbit::cuda {

/// The most matrices that share an input.
inline constexpr int kMaxParts = 3;

/// The first step of quant::quantize_blocks on `count` weights. Grid: a warp for each quantization
/// block.
struct FindBlockScales {
  Rows weights;
  int count;
  int block_size;
  float* scales;
};

/// Grid: a thread for every eight values.
struct QuantizeBlocks {
  FindBlockScales blocks;
  quant::CodeBook book;
  std::uint32_t* codes;
};

/// Quantizes as quant::quantize_row does. Grid: a block for each row.
struct QuantizeRows {
  Rows weights;
  int cols;
  std::int8_t* codes;
  float* scales;
};

/// Rounds a band of rows to 8 bits, into a cleared matrix of Layout::grouped_int8 with float16
/// scales. Grid: a block for each row.
struct QuantizeAndPack {
  static constexpr int kGroupSize = 32;
  Rows weights;
  int first_row;
  PackedMatrix matrix;
};

/// Packs a band of rows into a matrix that has been cleared and has its row scales. Grid: a warp
/// for each tile of the band.
struct PackTiles {
  /// A byte for each weight of the band.
  const std::uint8_t* codes;
  /// These are the first row's, as in quant::QuantizedRow. LLM.int8 has none of them.
  const float* scales;
  const float* offsets;
  const float* scale_steps;
  const float* offset_steps;
  /// The number of floats from one row's scales to the next row's.
  std::int64_t stride;
  int group_size;
  /// This must be the start of a panel.
  int first_row;
  int rows;
  PackedMatrix matrix;
};

/// Writes factor * weights in the order of the inputs, with the padding of their columns. Grid: a
/// warp for each tile of the largest band, by bands.
struct Dequantize {
  /// A faster variant for bfloat16 results of Layout::codes with float16 scales. It takes no
  /// factor, column order or padding.
  static constexpr int kCodesToBfloat16 = 1;

  struct Band {
    PackedMatrix matrix;
    /// This must be the start of a panel.
    int first_row;
    int rows;
    Rows to;
  };
  float factor;
  Band bands[kMaxParts];
};

/// Grid: a warp for each row.
struct SquaredRowNorms {
  PackedMatrix matrix;
  float* squares;
};

/// Prepares the input of a matmul. With `is_llm_int8`, values other than outliers are quantized and
/// dequantized. With `token_scales`, each row is divided by a scale that fits it to float16, and
/// keeps its codes exact. Grid: a block for each row.
struct PrepareActivations {
  Rows x;
  Rows to;
  int cols;
  int padding;
  bool is_llm_int8;
  float outlier_threshold;
  float* token_scales;
};

}  // namespace kbit::cuda
