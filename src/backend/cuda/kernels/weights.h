// The packed weight layout on the GPU, and the arguments of the kernels in weights.cu, which
// quantize, pack and dequantize.
//
// A matrix is padded with zeros to whole tiles and pairs of panels. A panel is 16 rows, and a tile
// 64 columns of a panel. A warp loads a tile at once, in the order of an MMA's A operand: lane 4g +
// t holds eight columns from 8t and eight from 32 + 8t, of the rows g and g + 8.
//
//   columns     0-7    8-15   16-23  24-31  | 32-39  40-47  48-55  56-63
//   rows 0, 8   lane 0 lane 1 lane 2 lane 3 | lane 0 lane 1 lane 2 lane 3
//   rows 1, 9   lane 4 lane 5 lane 6 lane 7 | lane 4 lane 5 lane 6 lane 7     and so on
#pragma once

#include "backend/cuda/rows.h"
#include "quant/code_book.h"

namespace kbit::cuda {

inline constexpr int kPanelRows = 16;
inline constexpr int kTileCols = 64;
inline constexpr int kHalfTileCols = kTileCols / 2;
/// The most matrices that share an input.
inline constexpr int kMaxParts = 3;

enum class Layout {
  /// 4-bit codes in tiles, with a scale for each row of a tile.
  codes,
  /// 4-bit codes in tiles, with a scale for each half of a row of a tile.
  split_codes,
  /// int8 in tiles, with a scale for each row of the matrix.
  int8,
  /// Floating-point values row by row, as cuBLASLt takes them.
  dense,
};

struct PackedMatrix {
  std::byte* data;
  float* scales;
  /// The values of the sixteen codes.
  const float* book;
  int rows;
  /// The number of tiles in a panel.
  int tiles;
  Layout layout;
  /// The type of a dense matrix's elements.
  DType dtype;
  /// The type that Float32Gemv rounds its operands to.
  DType rounding;
  bool is_llm_int8;
  float outlier_threshold;

  constexpr Rows as_rows() const { return {data, std::int64_t{tiles} * kTileCols, dtype}; }

  constexpr std::int64_t tile_of(int row, int col) const {
    return std::int64_t{row / kPanelRows} * tiles + col / kTileCols;
  }
  /// The index, in 8-wide vectors, of the codes or bytes at that place.
  constexpr std::int64_t vec8_index(int row, int col) const {
    const int lane = row % 8 * 4 + col % kHalfTileCols / kVecSize;
    const int half = col % kTileCols / kHalfTileCols;
    const int within = layout == Layout::int8 ? half * 64 + lane * 2 : lane * 4 + half * 2;
    return tile_of(row, col) * 128 + within + row % kPanelRows / 8;
  }
  /// The index of the scale of the 4-bit code at that place.
  constexpr std::int64_t scale_index(int row, int col) const {
    const std::int64_t pair = tile_of(row, col) * 8 + row % 8;
    const int half = col % kTileCols / kHalfTileCols;
    return (layout == Layout::split_codes ? 2 * pair + half : pair) * 2 + row % kPanelRows / 8;
  }
};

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

/// Repacks from bitsandbytes' layout. Grid: a thread for every eight values of the padded matrix.
struct PackTiles {
  const std::byte* codes;
  const float* scales;
  int cols;
  int block_size;
  /// How far into the block of the first scale the first weight lies.
  int block_offset;
  PackedMatrix matrix;
};

/// Writes factor * weights, with the padding of their columns. Grid: a warp for each tile of the
/// largest band, by bands.
struct Dequantize {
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
