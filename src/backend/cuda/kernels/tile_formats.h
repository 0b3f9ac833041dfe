// How each layout's tiles become the A operands of tensor-core MMAs. A format provides:
//
//   Half, Tile     the type of the operands, and what a lane loads of a tile
//   kDepth         how many tiles of each panel a warp prefetches into registers
//   kScales        0, or the number of scales in each row of a tile
//   load           reads a tile
//   operand        the i-th of its four operands, for the lane's values 4i to 4i + 3 of x
#pragma once

#include "backend/cuda/kernels/vec8.h"
#include "backend/cuda/kernels/weights.h"

namespace kbit::cuda {

/// The dequantization table: the two weights that each byte of codes stands for. Every lane has a
/// copy in its own shared-memory bank.
struct PairTable {
  Words pairs[256 * kWarpLanes / 4];
};

template <class H, int Scales>
struct CodeTiles {
  using Half = H;
  static constexpr Layout kLayout = Scales == 1 ? Layout::codes : Layout::split_codes;
  static constexpr int kDepth = 3;
  static constexpr int kScales = Scales;

  struct alignas(8 * Scales) TileScales {
    /// Indexed by half of the tile, and then by upper or lower row.
    float values[Scales][2];
  };
  struct Tile {
    Words codes;
    TileScales scales;
  };

  template <int Threads>
  KBIT_DEVICE static void fill(PairTable& table, const PackedMatrix& matrix) {
    constexpr int kPerByte = kWarpLanes / 4;
    each<256 * kPerByte / Threads>([&](int round) {
      const int place = round * Threads + thread_index();
      const int byte = place / kPerByte;
      const std::uint32_t pair = pack<Half>(matrix.book[byte >> 4], matrix.book[byte & 15]);
      table.pairs[place] = {pair, pair, pair, pair};
    });
  }

  class Panel {
   public:
    KBIT_DEVICE Panel(const PackedMatrix& matrix, int row)
        : codes_(reinterpret_cast<const Words*>(matrix.data) + matrix.tile_of(row, 0) * kWarpLanes +
                 lane_index()),
          scales_(reinterpret_cast<const TileScales*>(matrix.scales) + matrix.tile_of(row, 0) * 8 +
                  lane_index() / 4) {}

    KBIT_DEVICE Tile load(int tile) const {
      return {load_streamed(codes_ + tile * kWarpLanes), load_global(scales_ + tile * 8)};
    }

   private:
    const Words* codes_;
    const TileScales* scales_;
  };

  KBIT_DEVICE static Words operand(const Tile& tile, int i, const PairTable& table) {
    const auto* base = reinterpret_cast<const std::byte*>(table.pairs);
    const std::uint32_t own = lane_index() * 4;
    Words a;
    each<4>([&](int j) {
      const std::uint32_t word = tile.codes[i / 2 * 2 + j % 2];
      const int byte = i % 2 * 2 + j / 2;
      const std::uint32_t row = byte == 0 ? word << 7 : word >> (8 * byte - 7);
      a[j] = *reinterpret_cast<const std::uint32_t*>(base + ((row & 0x7F80) | own));
    });
    return a;
  }
};

/// int8 tiles. The rows' scales are applied in the epilogue.
struct ByteTiles {
  using Half = Float16;
  static constexpr Layout kLayout = Layout::int8;
  static constexpr int kDepth = 2;
  static constexpr int kScales = 0;

  struct Tile {
    Words halves[2];
  };

  class Panel {
   public:
    KBIT_DEVICE Panel(const PackedMatrix& matrix, int row)
        : codes_(reinterpret_cast<const Words*>(matrix.data) +
                 matrix.tile_of(row, 0) * 2 * kWarpLanes + lane_index()) {}

    KBIT_DEVICE Tile load(int tile) const {
      const Words* first = codes_ + tile * 2 * kWarpLanes;
      return {load_streamed(first), load_streamed(first + kWarpLanes)};
    }

   private:
    const Words* codes_;
  };

  KBIT_DEVICE static Words operand(const Tile& tile, int i, const PairTable& /*unused*/) {
    Words a;
    each<4>([&](int j) { a[j] = bytes_to_float16(tile.halves[i / 2][j % 2 * 2 + i % 2], j / 2); });
    return a;
  }
};

template <class H>
struct DenseTiles {
  using Half = H;
  static constexpr Layout kLayout = Layout::dense;
  static constexpr int kDepth = 1;
  static constexpr int kScales = 0;

  struct Tile {
    /// Indexed by half of the tile, and then by upper or lower row.
    Words vectors[2][2];
  };

  class Panel {
   public:
    KBIT_DEVICE Panel(const PackedMatrix& matrix, int row)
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

   private:
    const Words* upper_;
    const Words* lower_;
  };

  KBIT_DEVICE static Words operand(const Tile& tile, int i, const PairTable& /*unused*/) {
    Words a;
    each<4>([&](int j) { a[j] = tile.vectors[i / 2][j % 2][i % 2 * 2 + j / 2]; });
    return a;
  }
};

}  // namespace kbit::cuda
