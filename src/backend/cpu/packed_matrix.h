// The packed weight layout. A matrix W [rows, cols] is cut into panels of `Kernels::panel_rows`
// rows (two vectors of lanes), and each panel into blocks of 64 columns, stored one after the
// other. Within a block the rows are interleaved by 32-bit word, so a vector's lanes are different
// outputs and a matmul needs no horizontal sum. Padding is zero. With 4-bit codes and AVX-512:
//
//   matrix  | panel 0: rows 0-31      | panel 1: rows 32-63  | ...
//   panel   | block 0: columns 0-63   | block 1: 64-127      | ...
//   block   | word 0 of rows 0..31 | word 1 of rows 0..31 | ... | word 7 | 32 float16 scales |
//   word    8 codes: columns 8j to 8j + 7 of one row
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/dtype.h"
#include "quant/scheme.h"

namespace kbit::cpu {

inline constexpr int kBlock = 64;

enum class Layout {
  /// Words of eight 4-bit codes, as bitsandbytes stores them, and float16 scales. Integer
  /// arithmetic.
  codes,
  /// Words of four int8 weights, in the order of QuantizedBlock, and float16 scales. Integer
  /// arithmetic.
  int8,
  /// Codes of 2 to 8 bits with a scale, and perhaps an offset, for each group: see GroupLayout.
  /// Integer arithmetic.
  groups,
  /// int8 weights in two bit planes, so that greedy decoding can skip a quarter of the LM head: see
  /// kernels/matmul/bit_plane_blocks.h. `coarse_plane` is the same memory without the 2-bit plane.
  bit_planes,
  coarse_plane,
  /// 4-bit codes with float32 scales, dequantized for float32 arithmetic.
  exact_codes,
  /// Unquantized weights. A word holds one float32 or two bfloat16, and float16 is interleaved by
  /// half words.
  float32,
  bfloat16,
  float16,
};

/// Whether a matmul in this layout uses integer arithmetic. It is always inlined, so kernels of any
/// instruction set may call it.
[[gnu::always_inline]] constexpr bool has_integers(Layout layout) {
  return layout <= Layout::coarse_plane;
}

/// The largest magnitude of a weight in `bit_planes`. It leaves room for the coarse value, which
/// may differ by 2.
inline constexpr int kBitPlaneMax = 125;

/// How matmuls run fastest on this CPU. It does not affect results.
struct MatmulTuning {
  /// Whether the GEMV reads several panels at once.
  bool interleaves;
  /// The prefetch distance in bytes.
  int ahead;
  /// Whether the GEMM's tiles span two panels where there are registers for that.
  bool pairs_panels;
};

/// A block of Layout::groups has one or two bit planes of its codes, then its scales, and then any
/// offsets. A plane of width w has 2w words. Its bits of column k are in word (k / 8) mod 2w and
/// byte (k mod 8) / 2, from bit 2w · ⌊k / 16w⌋ on if k is odd, and w bits higher if it is even.
struct GroupLayout {
  int low_bits;
  int high_bits;
  /// The groups in a block: 2 or 4.
  int parts;
  bool has_offsets;
  /// Whether codes become bytes through PackedMatrix::table.
  bool has_table;
  /// Whether those bytes are signed, which they are if they need the whole range.
  bool is_signed;
  /// A code's value is `byte * byte_step + byte_base`.
  float byte_step;
  float byte_base;
  /// If not null, scales and offsets are int8 multiples of these, and not float16. They are
  /// [panel][super-block][scale, and any offset][row].
  Float16* steps;
  size_t block_bytes;
  /// 2⁴⁰ / block_bytes, rounded up, which turns a block's address into its number.
  std::uint64_t block_reciprocal;
};

struct PackedMatrix {
  Layout layout;
  std::byte* data;
  /// What follows the blocks: the 2-bit plane of `bit_planes`, or the steps of `groups`.
  std::byte* side_data;
  int blocks;
  /// Whether each half of a block of codes has its own scales.
  bool split_scales;
  /// The float16 scales are stored divided by this power of two, which brings them into range.
  float scale_unit;
  /// A factor for each row, or null. It is LLM.int8's scale, or the row's own `scale_unit`.
  const float* row_scales;
  /// For `exact_codes`, the type that dequantized weights are rounded to.
  DType rounding;
  /// The value of each code.
  const float* values;
  /// The first sixteen values in integers: value i is about `(table[i] - Kernels::zero_point) *
  /// table_step`.
  std::uint8_t table[16];
  /// FP4's ±1/192 is a fraction of a step, and rounding it the same way everywhere costs 1.5% in
  /// perplexity. It is 0 in `table` and a whole step in `raised_table`, which serves that fraction
  /// of the columns.
  std::uint8_t raised_table[16];
  float table_step;
  /// The output of `Kernels::transpose_float32` leaves this unset, since it is in the CPU's cache.
  MatmulTuning tuning;
  GroupLayout groups;
};

}  // namespace kbit::cpu
