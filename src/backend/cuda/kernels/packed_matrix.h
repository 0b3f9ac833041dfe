// The layouts of weights on the GPU.
//
// A matrix is padded to whole tiles and pairs of panels. A panel is 16 rows, and a tile 64 columns
// of a panel. A warp loads a tile at once, in the order of an MMA's A operand. Lane 4g + t holds
// two 8-wide vectors, which are called halves, of each of the rows g and g + 8. This is their t:
//
//   columns                     0-7   8-15   16-23   24-31   32-39   40-47   48-55   56-63
//   layouts of bitsandbytes     0     1      2       3       0       1       2       3
//   grouped layouts             0     0      1       1       2       2       3       3
//
// In a grouped layout, a lane's 16 columns are therefore always in one group. Except in LLM.int8,
//
//   weight = row scale · (scale · (value(code) - zero point) + offset).
//
// The row scale is a power of two, which brings the row's scales and weights into float16's range.
// With super-blocks, a scale or an offset is an int8 multiple of its super-block's.
//
// Four-bit codes make a word for each vector, with the first of two codes in the high half of their
// byte. Codes of five and six bits keep their low four bits in the same way. The tile then ends
// with one or two words for each lane, whose byte b has the other bits of the codes 2b and 2b + 1
// of all its vectors.
#pragma once

#include "backend/cuda/rows.h"

namespace kbit::cuda {

inline constexpr int kPanelRows = 16;
inline constexpr int kTileCols = 64;
inline constexpr int kHalfTileCols = kTileCols / 2;
/// The columns that a lane holds of a tile, and so the smallest group.
inline constexpr int kLaneCols = 2 * kVecSize;

enum class Layout {
  /// NF4 or FP4 in tiles, with a scale for each row of a tile.
  codes,
  /// NF4 or FP4 in tiles, with a scale for each half of a row of a tile.
  split_codes,
  /// LLM.int8 in tiles, with a scale for each row of the matrix.
  int8,
  /// Floating-point values row by row, as cuBLASLt takes them.
  dense,
  /// The rest are the grouped layouts: a 4-bit table, unsigned integers, and FP8.
  grouped_table,
  grouped_int4,
  grouped_int5,
  grouped_int6,
  grouped_int8,
  grouped_e4m3,
};

constexpr bool is_grouped(Layout layout) {
  return layout > Layout::dense;
}

constexpr bool has_groups(Layout layout) {
  return layout != Layout::dense && layout != Layout::int8;
}

/// The bits that a code takes in a layout other than the dense one.
constexpr int code_bits(Layout layout) {
  if (layout == Layout::grouped_int5) return 5;
  if (layout == Layout::grouped_int6) return 6;
  return layout == Layout::int8 || layout >= Layout::grouped_int8 ? 8 : 4;
}

constexpr int tile_bytes(Layout layout) {
  return kPanelRows * kTileCols / 8 * code_bits(layout);
}

/// One of a tile's 8-wide vectors.
struct TilePlace {
  int lane;
  int half;
  /// This is 1 in the last eight rows of the tile, and otherwise 0.
  int lower;

  /// The index of the vector among its lane's four.
  constexpr int vector() const { return 2 * half + lower; }
  /// Where a code has its `count` bits above the lowest four. The result counts through the bits
  /// of one byte in each of the lane's words.
  constexpr int high_bit(int count, int code) const { return (2 * vector() + code % 2) * count; }
};

/// A value for each group of columns in each row. For each panel and group there are 16 scales, in
/// the order of the rows 0, 8, 1, 9 and so on, and then 16 offsets if the matrix has any.
struct GroupValues {
  std::byte* data;
  /// A group has 2^shift columns.
  int shift;
  /// The number of groups in a row.
  int count;
};

struct PackedMatrix {
  std::byte* data;
  /// The row scales.
  float* scales;
  /// The values of a table's sixteen codes.
  const float* book;
  /// If the columns are permuted, the input that each of them multiplies, up to the end of the last
  /// tile.
  const std::int32_t* order;
  /// The scales and offsets of the groups, or of the super-blocks.
  GroupValues groups;
  /// With super-blocks, the int8 multiples of each group.
  GroupValues multiples;
  int rows;
  int cols;
  /// The number of tiles in a panel.
  int tiles;
  Layout layout;
  /// The type of a dense matrix's elements, or of `groups`.
  DType dtype;
  /// The type that Float32Gemv rounds its operands to.
  DType rounding;
  bool has_offset;
  bool is_llm_int8;
  float zero_point;
  float outlier_threshold;

  constexpr Rows as_rows() const { return {data, std::int64_t{tiles} * kTileCols, dtype}; }
  constexpr Rows group_values() const { return {groups.data, 0, dtype}; }

  constexpr std::int64_t tile_of(int row, int col) const {
    return std::int64_t{row / kPanelRows} * tiles + col / kTileCols;
  }
  /// The start of the tile that holds that place.
  constexpr std::byte* tile_at(int row, int col) const {
    return data + tile_of(row, col) * tile_bytes(layout);
  }
  constexpr TilePlace place_of(int row, int col) const {
    const int vector = col % kTileCols / kVecSize;
    const bool are_adjacent = is_grouped(layout);
    return {row % 8 * 4 + (are_adjacent ? vector / 2 : vector % 4),
            are_adjacent ? vector % 2 : vector / 4, row % kPanelRows / 8};
  }
  /// The first column of a lane's half, counted from the start of the tile.
  constexpr int column_of(int lane, int half) const {
    return (is_grouped(layout) ? lane % 4 * 2 + half : lane % 4 + half * 4) * kVecSize;
  }
  /// The eight bytes, or the word of 4-bit codes, of the vector at that place.
  constexpr std::byte* codes_at(int row, int col) const {
    const TilePlace at = place_of(row, col);
    if (code_bits(layout) == 8)
      return tile_at(row, col) + (at.half * 64 + at.lane * 2 + at.lower) * 8;
    return tile_at(row, col) + (at.lane * 4 + at.vector()) * 4;
  }
  /// The words with the high bits of the lane that holds that place.
  constexpr std::byte* high_bits_at(int row, int col) const {
    return tile_at(row, col) + kPanelRows * kTileCols / 2 +
           place_of(row, col).lane * (code_bits(layout) - 4) * 4;
  }

  /// The number of values that `groups` and `multiples` have for one group of a panel.
  constexpr int group_stride() const { return has_offset ? 2 * kPanelRows : kPanelRows; }
  /// The index in `values` of the scale of that place. Its offset comes kPanelRows later.
  constexpr std::int64_t group_index(const GroupValues& values, int row, int col) const {
    const std::int64_t group =
        std::int64_t{row / kPanelRows} * values.count + (col >> values.shift);
    return group * group_stride() + row % 8 * 2 + row % kPanelRows / 8;
  }
};

}  // namespace kbit::cuda
