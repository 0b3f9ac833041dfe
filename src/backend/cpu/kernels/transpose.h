// Reading a packed matrix by columns. A backward product sums over the matrix's rows, along which
// the scales change. So a few columns at a time are decoded and rounded again, with a scale for
// every 64 rows, into a panel that the forward kernels can multiply by.
#pragma once

#include "backend/cpu/kernels/float_product.h"
#include "backend/cpu/kernels/product.h"

namespace kbit::cpu {

template <class V>
struct Transpose {
  using F = typename V::F;
  using M = Math<V>;
  static constexpr int kLanes = V::kLanes;
  static constexpr int kRows = 2 * kLanes;
  static constexpr int kVectors = kBlock / kLanes;

  static void transpose(const PackedMatrix& matrix, std::int64_t rows, const float* gains,
                        std::int64_t first_col, int strips, const PackedMatrix& panel) {
    const bool rounds = panel.layout == Layout::transposed_bytes;
    const size_t block_bytes =
        rounds ? TransposedBlocks<V>::kBytes : PlainColumns<V, float>::kBytes;
    for (std::int64_t b = 0; b < panel.blocks; ++b) {
      F factors[kVectors];
      for (int i = 0; i < kVectors; ++i)
        factors[i] = row_factors(matrix, rows, gains, b * kBlock + i * kLanes);
      for (std::int64_t strip = 0; strip < strips; ++strip) {
        alignas(64) float columns[kRows][kBlock];
        with_format<V>(matrix, [&](const auto& format) {
          decode(format, matrix, rows, b * kBlock, first_col + strip * kRows, factors, columns);
        });
        std::byte* block = panel.data + (strip * panel.blocks + b) * block_bytes;
        rounds ? put_bytes(columns, block) : put_floats(columns, block);
      }
    }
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
  /// What turns a column's values into weights, for a vector of rows.
  static F row_factors(const PackedMatrix& matrix, std::int64_t rows, const float* gains,
                       std::int64_t first) {
    if (first >= rows) return V::splat(0);
    F factors = V::splat(matrix.scale_unit);
    if (matrix.row_scales != nullptr) factors = factors * V::load(matrix.row_scales + first);
    return gains != nullptr ? factors * M::load_some(gains + first, rows - first) : factors;
  }

  template <class Format>
  [[gnu::noinline]] static void decode(const Format& source, const PackedMatrix& matrix,
                                       std::int64_t rows, std::int64_t first_row,
                                       std::int64_t first_col, const F* factors,
                                       float (&columns)[kRows][kBlock]) {
    const Format format = source;
    const int offset = static_cast<int>(first_col % kBlock / kRows) * kRows;
    for (int i = 0; i < kVectors; ++i) {
      // Past the last strip any will do, since the factors are zero.
      const std::int64_t strip = M::lesser(first_row + i * kLanes, rows - 1) / kRows;
      const std::byte* block =
          matrix.data + (strip * matrix.blocks + first_col / kBlock) * Format::kBytes;
      const std::byte* next = block + kBlock / kRows * matrix.blocks * Format::kBytes;
      for (size_t at = i % 2 * 64; at < Format::kBytes; at += 128) __builtin_prefetch(next + at);
      const F factor = factors[i];
      for (int eight = 0; eight < kRows; eight += 8) {
        KBIT_UNROLL
        for (int k = 0; k < 8; ++k) {
          V::store(&columns[eight + k][i * kLanes],
                   format.column(block, ((offset + eight) & ~7) | k, i % 2) * factor);
        }
      }
    }
  }

  static void put_floats(const float (&columns)[kRows][kBlock], std::byte* block) {
    transpose_floats<V>({columns[0], kBlock}, kRows, kBlock, reinterpret_cast<float*>(block),
                        kRows);
  }

  static void put_bytes(const float (&columns)[kRows][kBlock], std::byte* block) {
    auto* scales = reinterpret_cast<float*>(block + TransposedBlocks<V>::kWordBytes);
    alignas(64) std::int8_t bytes[kRows][kBlock];
    for (int k = 0; k < kRows; ++k) {
      F top = V::splat(1e-30F);
      KBIT_UNROLL
      for (int n = 0; n < kBlock; n += kLanes) top = V::max(top, V::abs(V::load(&columns[k][n])));
      top = M::max_across(top);
      scales[k] = V::first(top) * (1.0F / kTableReach<V>);
      const F inverse = V::splat(kTableReach<V>) / top;
      typename V::I rounded[kVectors];
      KBIT_UNROLL
      for (int i = 0; i < kVectors; ++i)
        rounded[i] = V::round(V::load(&columns[k][i * kLanes]) * inverse);
      Prepare<V>::store_bytes(rounded, bytes[k]);
      const auto zero = V::splat_int(static_cast<std::int32_t>(V::kTableZero * 0x01010101U));
      for (int n = 0; n < kBlock; n += 4 * kLanes)
        V::store_ints(&bytes[k][n], V::add_bytes(V::load_ints(&bytes[k][n]), zero));
    }
    // Words move as floats would.
    transpose_floats<V>({reinterpret_cast<const float*>(bytes), kBlock / 4}, kRows, kBlock / 4,
                        reinterpret_cast<float*>(block), kRows);
  }
};

}  // namespace kbit::cpu
