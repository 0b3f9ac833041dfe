// Reading a packed matrix by columns, for backward products.
#pragma once

#include "backend/cpu/kernels/float_product.h"
#include "backend/cpu/kernels/product.h"
#include "backend/cpu/kernels/slabs.h"

namespace kbit::cpu {

template <class V>
struct Transpose {
  using F = typename V::F;
  using M = Math<V>;
  static constexpr int kLanes = V::kLanes;
  static constexpr int kRows = 2 * kLanes;
  static constexpr int kVectors = kBlock / kLanes;

  static void exactly(const Columns& columns, std::byte* panel) {
    for (int first = 0; first < columns.blocks; first += kSlabBlocks) {
      Columns slab = columns;
      slab.first_row += std::int64_t{first} * kBlock;
      slab.blocks = M::lesser(kSlabBlocks, columns.blocks - first);
      for_vectors(slab, [&](std::int64_t strip, int v, const Decoded& decoded) {
        float* out = reinterpret_cast<float*>(panel) +
                     (strip * columns.blocks + first) * kBlock * kRows + v * kLanes;
        transpose_floats<V>({decoded[0], kStep}, kLanes, slab.blocks * kBlock, out, kRows);
      });
    }
  }

  static void slab(const Columns& columns, std::byte* weights) {
    for_vectors(columns, [&](std::int64_t strip, int v, Decoded& decoded) {
      with_count<kSlabBlocks>(columns.blocks, [&]<int Blocks>(Count<Blocks>) {
        round<Blocks>(decoded, weights + strip * Slabs<V>::kStripBytes, v);
      });
    });
  }

  static void row_squares(const PackedMatrix& matrix, std::int64_t strip, std::int64_t cols,
                          float* squares) {
    for (int v = 0; v < 2; ++v) {
      const std::int64_t first = strip * kRows + v * kLanes;
      const F factors = row_factors(matrix, first + kLanes, nullptr, first);
      F total = V::splat(0);
      with_format<V>(matrix, [&]<class Format>(const Format& format) {
        for (std::int64_t b = 0; b < matrix.blocks; ++b) {
          const std::byte* block = matrix.data + (strip * matrix.blocks + b) * Format::kBytes;
          F sum = V::splat(0);
          for (int k = 0; k < M::lesser(std::int64_t{kBlock}, cols - b * kBlock); ++k) {
            const F weights = format.column(block, k, v) * factors;
            sum = V::fma(weights, weights, sum);
          }
          total = total + sum;
        }
      });
      V::store(squares + v * kLanes, total);
    }
  }

 private:
  static constexpr int kStep = kSlab + 16;
  /// The columns that become the lanes of a vector.
  using Decoded = float[kLanes][kStep];

  /// What turns a column's values into weights, for a vector of rows.
  static F row_factors(const PackedMatrix& matrix, std::int64_t rows, const float* gains,
                       std::int64_t first) {
    if (first >= rows) return V::splat(0);
    F factors = V::splat(matrix.scale_unit);
    if (matrix.row_scales != nullptr) factors = factors * V::load(matrix.row_scales + first);
    return gains != nullptr ? factors * M::load_some(gains + first, rows - first) : factors;
  }

  /// Calls `visit(strip, v, decoded)` for both vectors of each strip of a slab.
  template <class Visitor>
  static void for_vectors(const Columns& slab, const Visitor& visit) {
    F factors[kSlabBlocks * kVectors];
    for (int i = 0; i < slab.blocks * kVectors; ++i)
      factors[i] = row_factors(*slab.matrix, slab.rows, slab.gains, slab.first_row + i * kLanes);
    alignas(kLine) Decoded decoded;
    for (int i = 0; i < 2 * slab.strips; ++i) {
      with_format<V>(*slab.matrix, [&](const auto& format) {
        decode(format, slab, slab.first_col + i * kLanes, factors, decoded);
      });
      visit(i / 2, i % 2, decoded);
    }
  }

  template <class Format>
  [[gnu::noinline]] static void decode(const Format& source, const Columns& columns,
                                       std::int64_t first_col, const F* factors, Decoded& out) {
    const Format format = source;
    const Columns slab = columns;
    const size_t strip_bytes = slab.matrix->blocks * Format::kBytes;
    const std::byte* const blocks = slab.matrix->data + first_col / kBlock * Format::kBytes;
    const int offset = static_cast<int>(first_col % kBlock);
    for (int i = 0; i < slab.blocks * kVectors; ++i) {
      // Past the last strip any will do, since the factors are zero.
      const std::int64_t strip = M::lesser(slab.first_row + i * kLanes, slab.rows - 1) / kRows;
      const std::byte* block = blocks + strip * strip_bytes;
      // Each vector asks for its share of the next slab's block.
      constexpr size_t kShare = Format::kBytes / (2 * kVectors);
      const std::byte* next =
          block + kSlab / kRows * strip_bytes + (offset / kLanes * 2 + i % 2) * kShare;
      KBIT_UNROLL
      for (size_t at = 0; at < kShare; at += kLine) __builtin_prefetch(next + at, 0, 2);

      for (int eight = 0; eight < kLanes; eight += 8) {
        // Storing in between would make the compiler load the word and its scales again.
        F weights[8];
        KBIT_UNROLL
        for (int k = 0; k < 8; ++k)
          weights[k] = format.column(block, ((offset + eight) & ~7) | k, i % 2) * factors[i];
        KBIT_UNROLL
        for (int k = 0; k < 8; ++k) V::store(&out[eight + k][i * kLanes], weights[k]);
      }
    }
  }

  /// Fills vector `v` of a strip's slab.
  template <int Blocks>
  [[gnu::noinline]] static void round(Decoded& decoded, std::byte* strip, int v) {
    using Weights = typename Slabs<V>::Weights;
    constexpr int kSharing = V::kNarrowSums ? 1 : Blocks;
    alignas(kLine) std::int8_t bytes[kLanes][Blocks * kBlock];
    F tops[Blocks / kSharing][kLanes];
    for (int k = 0; k < kLanes; ++k) {
      const Mixed<V, Blocks> mixed(decoded[k]);
      mixed.store(decoded[k]);
      KBIT_UNROLL
      for (int i = 0; i < Blocks / kSharing; ++i) tops[i][k] = mixed.top(i * kSharing, kSharing);
    }
    float factors[Blocks / kSharing][kLanes];
    for (int i = 0; i < Blocks / kSharing; ++i) {
      const F top = V::max(M::max_of_each(tops[i]), V::splat(1e-30F));
      auto* scales = reinterpret_cast<float*>(strip + i * Weights::kBytes + Weights::kWordBytes);
      V::store(scales + v * kLanes,
               top * V::splat(1.0F / (kTableReach<V> * Mixed<V, Blocks>::kPoints)));
      V::store(factors[i], V::splat(kTableReach<V>) / top);
    }
    for (int k = 0; k < kLanes; ++k) {
      KBIT_UNROLL
      for (int b = 0; b < Blocks; ++b)
        Prepare<V>::round_values(decoded[k] + b * kBlock, V::splat(factors[b / kSharing][k]),
                                 bytes[k] + b * kBlock);
    }
    constexpr int kQuads = kBlock / 4;
    const auto zero = V::splat_int(static_cast<std::int32_t>(V::kTableZero * 0x01010101U));
    for (int quad = 0; quad < Blocks * kQuads; quad += kLanes) {
      // Words move as floats would.
      F square[kLanes];
      KBIT_UNROLL
      for (int k = 0; k < kLanes; ++k)
        square[k] = V::as_float(V::add_bytes(V::load_ints(bytes[k] + 4 * quad), zero));
      M::transpose(square);
      auto* words = reinterpret_cast<float*>(strip + quad / kQuads * Weights::kBytes);
      KBIT_UNROLL
      for (int i = 0; i < kLanes; ++i)
        V::store(words + (quad % kQuads + i) * kRows + v * kLanes, square[i]);
    }
  }
};

}  // namespace kbit::cpu
