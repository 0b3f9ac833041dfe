// How weights lie on the device, and the arguments of the kernels in weights.cu, which make and
// unmake that layout.
//
// A matrix is padded with zeros to whole tiles and pairs of panels. A panel is 16 rows, and a tile
// 64 columns of a panel. A warp loads a tile at once, in the order in which the tensor cores take
// it: lane 4g + t holds the vectors at columns 8t and 32 + 8t of the rows g and g + 8.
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
  /// The same, with a scale for each half of such a row.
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
  /// In a panel.
  int tiles;
  Layout layout;
  /// Of a dense matrix's elements.
  DType dtype;
  /// What the factors of an exact product are rounded to.
  DType rounding;
  bool is_llm_int8;
  float outlier_threshold;

  constexpr Rows as_rows() const { return {data, std::int64_t{tiles} * kTileCols, dtype}; }

  constexpr std::int64_t tile_of(int row, int col) const {
    return std::int64_t{row / kPanelRows} * tiles + col / kTileCols;
  }
  /// Counts the vectors of codes or bytes before the one at that place.
  constexpr std::int64_t vec8_index(int row, int col) const {
    const int lane = row % 8 * 4 + col % kHalfTileCols / kVecSize;
    const int half = col % kTileCols / kHalfTileCols;
    const int within = layout == Layout::int8 ? half * 64 + lane * 2 : lane * 4 + half * 2;
    return tile_of(row, col) * 128 + within + row % kPanelRows / 8;
  }
  /// For codes.
  constexpr std::int64_t scale_index(int row, int col) const {
    const std::int64_t pair = tile_of(row, col) * 8 + row % 8;
    const int half = col % kTileCols / kHalfTileCols;
    return (layout == Layout::split_codes ? 2 * pair + half : pair) * 2 + row % kPanelRows / 8;
  }
};

/// The steps of quant::quantize_blocks on `count` weights. Grid: a warp for each block.
struct FindBlockScales {
  Rows weights;
  int count;
  int block_size;
  float* scales;
};

/// Grid: a thread for each vec.
struct QuantizeBlocks {
  FindBlockScales blocks;
  quant::CodeBook book;
  std::uint32_t* codes;
};

/// As quant::quantize_row. Grid: a block for each row.
struct QuantizeRows {
  Rows weights;
  int cols;
  std::int8_t* codes;
  float* scales;
};

/// From bitsandbytes' layout. Grid: a thread for each vec of the padded matrix.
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
    /// The start of a panel.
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

/// Makes the input of a product. With `is_llm_int8`, ordinary values are rounded to their codes.
/// With `token_scales`, each row is divided by one that fits it to float16, and keeps its codes
/// exact. Grid: a block for each row.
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
