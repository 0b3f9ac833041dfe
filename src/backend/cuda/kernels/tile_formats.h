// How each layout's tiles become the A operands of tensor-core MMAs. An object of a format reads
// one panel, and provides:
//
//   Half, Tile     the type of the operands, and what a lane loads of a tile
//   kDepth         how many tiles of each panel a warp prefetches into registers
//   kScales        0, or the number of scales in each row of a tile that multiply the MMAs' sums
//   Table          PairTable or NoTable
//   load           reads a tile
//   operand        the i-th of its four operands, for the lane's values 4i to 4i + 3 of x
#pragma once

#include <type_traits>

#include "backend/cuda/kernels/dequantize.h"
#include "backend/cuda/kernels/packed_matrix.h"
#include "backend/cuda/kernels/vec8.h"

namespace kbit::cuda {

/// The dequantization table: the two values that each byte of codes stands for. Every lane has a
/// copy in its own shared-memory bank.
struct PairTable {
  Words pairs[256 * kWarpLanes / 4];

  template <class Half, int Threads>
  KBIT_DEVICE void fill(const float* book) {
    constexpr int kPerByte = kWarpLanes / 4;
    each<256 * kPerByte / Threads>([&](int round) {
      const int place = round * Threads + thread_index();
      const int byte = place / kPerByte;
      const std::uint32_t pair = pack<Half>(book[byte >> 4], book[byte & 15]);
      pairs[place] = {pair, pair, pair, pair};
    });
  }

  KBIT_DEVICE std::uint32_t look_up(std::uint32_t word, int byte) const {
    const std::uint32_t own = lane_index() * 4;
    const std::uint32_t row = byte == 0 ? word << 7 : word >> (8 * byte - 7);
    return *reinterpret_cast<const std::uint32_t*>(reinterpret_cast<const std::byte*>(pairs) +
                                                   ((row & 0x7F80) | own));
  }
};

struct NoTable {
  template <class Half, int Threads>
  KBIT_DEVICE void fill(const float* /*book*/) {}
};

/// The values of the lane's two rows in the first group.
template <class Pair>
KBIT_DEVICE const Pair* own_pairs(const PackedMatrix& matrix, const GroupValues& values, int row) {
  if (values.data == nullptr) return nullptr;
  return reinterpret_cast<const Pair*>(values.data) +
         matrix.group_index(values, row + lane_index() / 4, 0) / 2;
}

/// The tiles of NF4 and FP4. The rows' scales are applied in the epilogue.
template <class H, int Scales>
class CodeTiles {
 public:
  using Half = H;
  static constexpr Layout kLayout = Scales == 1 ? Layout::codes : Layout::split_codes;
  static constexpr int kDepth = 4;
  static constexpr int kScales = Scales;
  using Table = PairTable;

  struct Tile {
    Words codes;
    /// The float16 scales of the lane's upper and lower row, for each part of the tile.
    std::uint32_t scales[Scales];
  };

  KBIT_DEVICE CodeTiles(const PackedMatrix& matrix, int row)
      : codes_(reinterpret_cast<const Words*>(matrix.tile_at(row, 0)) + lane_index()),
        scales_(own_pairs<std::uint32_t>(matrix, matrix.groups, row)) {}

  KBIT_DEVICE Tile load(int tile) const {
    Tile loaded{load_streamed(codes_ + tile * kWarpLanes)};
    each<Scales>([&](int i) { loaded.scales[i] = load_global(scales_ + (tile * Scales + i) * 8); });
    return loaded;
  }

  KBIT_DEVICE Words operand(const Tile& tile, int i, const PairTable& table) const {
    Words a;
    each<4>([&](int j) { a[j] = table.look_up(tile.codes[i / 2 * 2 + j % 2], i % 2 * 2 + j / 2); });
    return a;
  }

 private:
  const Words* codes_;
  const std::uint32_t* scales_;
};

/// The tiles of LLM.int8. The rows' scales are applied in the epilogue.
class ByteTiles {
 public:
  using Half = Float16;
  static constexpr Layout kLayout = Layout::int8;
  static constexpr int kDepth = 2;
  static constexpr int kScales = 0;
  using Table = NoTable;

  struct Tile {
    Words halves[2];
  };

  KBIT_DEVICE ByteTiles(const PackedMatrix& matrix, int row)
      : codes_(reinterpret_cast<const Words*>(matrix.data) +
               matrix.tile_of(row, 0) * 2 * kWarpLanes + lane_index()) {}

  KBIT_DEVICE Tile load(int tile) const {
    const Words* first = codes_ + tile * 2 * kWarpLanes;
    return {load_streamed(first), load_streamed(first + kWarpLanes)};
  }

  KBIT_DEVICE Words operand(const Tile& tile, int i, NoTable /*unused*/) const {
    Words a;
    each<4>([&](int j) { a[j] = bytes_to_float16(tile.halves[i / 2][j % 2 * 2 + i % 2], j / 2); });
    return a;
  }

 private:
  const Words* codes_;
};

/// The tiles of a grouped layout, with float16 scales. An MMA spans up to four groups, so each
/// weight is dequantized in float32 and then rounded, as for a GEMM. The rows' scales are applied
/// in the epilogue. Group sizes, offsets and super-blocks change only addresses and predicates, so
/// they need no instantiations of their own.
template <class H, Layout L>
class GroupedTiles {
  static constexpr int kBits = code_bits(L);
  static constexpr int kHighBits = kBits % 4;
  static constexpr bool kHasTable = L == Layout::grouped_table;
  static constexpr int kTileWords = kWarpLanes * kBits;

 public:
  using Half = H;
  static constexpr Layout kLayout = L;
  static constexpr int kDepth = 2;
  static constexpr int kScales = 0;
  using Table = std::conditional_t<kHasTable, PairTable, NoTable>;

  struct Tile {
    Words codes[kBits / 4];
    std::uint32_t high_bits[2];
    /// The first of each is for the scales of the lane's two rows, and the second for the offsets.
    std::uint32_t groups[2];
    std::uint32_t multiples[2];
  };

  KBIT_DEVICE GroupedTiles(const PackedMatrix& matrix, int row)
      : words_(reinterpret_cast<const std::uint32_t*>(matrix.data) +
               matrix.tile_of(row, 0) * kTileWords),
        groups_(own_pairs<std::uint32_t>(matrix, matrix.groups, row)),
        multiples_(own_pairs<std::uint16_t>(matrix, matrix.multiples, row)),
        group_shift_(matrix.groups.shift),
        multiple_shift_(matrix.multiples.shift),
        stride_(matrix.group_stride() / 2),
        zero_(kIntegerBias + matrix.zero_point) {}

  KBIT_DEVICE Tile load(int tile) const {
    constexpr int kPairs = kPanelRows / 2;
    const std::uint32_t* words = words_ + tile * kTileWords;
    const int col = tile * kTileCols + lane_index() % 4 * kLaneCols;
    Tile loaded{.multiples = {0x0101, 0x0101}};
    each<kBits / 4>([&](int i) {
      loaded.codes[i] =
          load_streamed(reinterpret_cast<const Words*>(words) + i * kWarpLanes + lane_index());
    });
    if constexpr (kHighBits > 0) {
      each<kHighBits>([&](int i) {
        loaded.high_bits[i] = load_global(words + 4 * kWarpLanes + lane_index() * kHighBits + i);
      });
    }
    each<2>([&](int i) {
      if (i * kPairs >= stride_) return;
      loaded.groups[i] = load_global(groups_ + (col >> group_shift_) * stride_ + i * kPairs);
      if (multiples_ == nullptr) return;
      loaded.multiples[i] =
          load_global(multiples_ + (col >> multiple_shift_) * stride_ + i * kPairs);
    });
    return loaded;
  }

  KBIT_DEVICE Words operand(const Tile& tile, int i, const Table& table) const {
    Words a;
    each<4>([&](int j) {
      const TilePlace place{.half = i / 2, .lower = j % 2};
      const auto group_value = [&](int which) {
        return unpack<Float16>(tile.groups[which] >> 16 * place.lower) *
               static_cast<float>(
                   static_cast<std::int8_t>(tile.multiples[which] >> 8 * place.lower));
      };
      const float scale = group_value(0) * (L == Layout::grouped_e4m3 ? kE4m3Factor : 1);
      const float offset = kIntegerBias != 0 ? fmaf(-zero_, scale, group_value(1)) : group_value(1);
      const auto weight = [&](int code) {
        return fmaf(value_of(tile, place, code, table), scale, offset);
      };
      const int first = i % 2 * 4 + j / 2 * 2;
      a[j] = pack<Half>(weight(first), weight(first + 1));
    });
    return a;
  }

 private:
  /// An integer code becomes a float by taking the place of one byte of this number's significand.
  static constexpr float kIntegerBias =
      kHasTable || L == Layout::grouped_e4m3 ? 0 : (kBits == 8 ? 0x1p15F : 0x1p7F);

  /// The value of one of a vector's codes, with kIntegerBias or without kE4m3Factor.
  KBIT_DEVICE static float value_of(const Tile& tile, const TilePlace& place, int code,
                                    const Table& table) {
    if constexpr (kBits == 8) {
      const std::uint32_t word = tile.codes[place.half][place.lower * 2 + code / 4];
      if (L == Layout::grouped_e4m3) return small_e4m3(word, code % 4);
      return as_float(select_bytes(word, as_word(kIntegerBias), 0x7404 | code % 4 << 4));
    } else if constexpr (kHasTable) {
      return unpack<Half>(table.look_up(tile.codes[0][place.vector()], code / 2) >> code % 2 * 16);
    } else {
      constexpr std::uint32_t kHighMask = 0x10101010U * ((1U << kHighBits) - 1);
      const int bit = place.high_bit(kHighBits, code);
      const std::uint32_t low = tile.codes[0][place.vector()] >> (code % 2 == 0 ? 4 : 0);
      const std::uint32_t high = tile.high_bits[bit / 8] >> bit % 8 << 4;
      const std::uint32_t bytes = (low & 0x0F0F0F0FU) | (high & kHighMask);
      return as_float(select_bytes(bytes, as_word(kIntegerBias), 0x7044 | code / 2 << 8));
    }
  }

  const std::uint32_t* words_;
  const std::uint32_t* groups_;
  const std::uint16_t* multiples_;
  int group_shift_;
  int multiple_shift_;
  /// The number of pairs from one group to the next.
  int stride_;
  /// What value_of gives for the zero point.
  float zero_;
};

template <class H>
class DenseTiles {
 public:
  using Half = H;
  static constexpr Layout kLayout = Layout::dense;
  static constexpr int kDepth = 1;
  static constexpr int kScales = 0;
  using Table = NoTable;

  struct Tile {
    /// Indexed by half of the tile, and then by upper or lower row.
    Words vectors[2][2];
  };

  KBIT_DEVICE DenseTiles(const PackedMatrix& matrix, int row)
      : upper_(reinterpret_cast<const Words*>(
            matrix.as_rows().at(row + lane_index() / 4, lane_index() % 4 * kVecSize))),
        lower_(upper_ + matrix.tiles * kTileCols) {}

  KBIT_DEVICE Tile load(int tile) const {
    Tile loaded;
    each<4>([&](int i) {
      loaded.vectors[i % 2][i / 2] =
          load_streamed((i < 2 ? upper_ : lower_) + tile * 8 + i % 2 * 4);
    });
    return loaded;
  }

  KBIT_DEVICE Words operand(const Tile& tile, int i, NoTable /*unused*/) const {
    Words a;
    each<4>([&](int j) { a[j] = tile.vectors[i / 2][j % 2][i % 2 * 2 + j / 2]; });
    return a;
  }

 private:
  const Words* upper_;
  const Words* lower_;
};

}  // namespace kbit::cuda
