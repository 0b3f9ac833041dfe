// Dequantizes and transposes part of a packed matrix W, for the backward GEMM dx = dy · W. The
// columns of W become the rows of a matrix in the packed layout, so the forward microkernels can
// multiply by it: either in float32, or Hadamard-transformed and requantized to 8 bits (see
// gemm_backward.h).
#pragma once

#include "backend/cpu/kernels/matmul/float_gemm.h"
#include "backend/cpu/kernels/matmul/gemm_backward.h"
#include "backend/cpu/kernels/matmul/gemm_gemv.h"

namespace kbit::cpu {

template <class V>
struct Transpose {
  using F = typename V::F;
  using M = Math<V>;
  static constexpr int kLanes = V::kLanes;
  static constexpr int kRows = 2 * kLanes;
  static constexpr int kVectors = kBlock / kLanes;

  static void float32(const Columns& columns, std::byte* slice) {
    for (int first = 0; first < columns.blocks; first += kBlocksPerKBlock) {
      Columns k_block = columns;
      k_block.first_row += std::int64_t{first} * kBlock;
      k_block.blocks = M::lesser(kBlocksPerKBlock, columns.blocks - first);
      for_vectors(k_block, [&](std::int64_t panel, int v, const Dequantized& dequantized) {
        float* out = reinterpret_cast<float*>(slice) +
                     (panel * columns.blocks + first) * kBlock * kRows + v * kLanes;
        transpose_floats<V>({dequantized[0], kStep}, kLanes, k_block.blocks * kBlock, out, kRows);
      });
    }
  }

  static void requantize(const Columns& columns, std::byte* weights) {
    for_vectors(columns, [&](std::int64_t panel, int v, Dequantized& dequantized) {
      with_count<kBlocksPerKBlock>(columns.blocks, [&]<int Blocks>(Count<Blocks>) {
        round<Blocks>(dequantized, weights + panel * BackwardGemm<V>::kPanelBytes, v);
      });
    });
  }

  static void row_squares(const PackedMatrix& matrix, std::int64_t panel, std::int64_t cols,
                          float* squares) {
    for (int v = 0; v < 2; ++v) {
      const std::int64_t first = panel * kRows + v * kLanes;
      const F factors = row_factors(matrix, first + kLanes, nullptr, first);
      F total = V::splat(0);
      with_format<V>(matrix, [&](const auto& format) {
        for (std::int64_t b = 0; b < matrix.blocks; ++b) {
          const std::byte* block = matrix.data + (panel * matrix.blocks + b) * block_bytes(format);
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
  static constexpr int kStep = kKBlock + 16;
  /// The columns that become the lanes of a vector.
  using Dequantized = float[kLanes][kStep];

  /// The factors that turn a block format's `column` into true weights, for a vector of rows.
  static F row_factors(const PackedMatrix& matrix, std::int64_t rows, const float* gains,
                       std::int64_t first) {
    if (first >= rows) return V::splat(0);
    F factors = V::splat(matrix.scale_unit);
    if (matrix.row_scales != nullptr) factors = factors * V::load(matrix.row_scales + first);
    return gains != nullptr ? factors * M::load_some(gains + first, rows - first) : factors;
  }

  /// Calls `visit(panel, v, dequantized)` for both vectors of each panel of a K-block.
  template <class Visitor>
  static void for_vectors(const Columns& k_block, const Visitor& visit) {
    F factors[kBlocksPerKBlock * kVectors];
    for (int i = 0; i < k_block.blocks * kVectors; ++i)
      factors[i] =
          row_factors(*k_block.matrix, k_block.rows, k_block.gains, k_block.first_row + i * kLanes);
    alignas(kLine) Dequantized dequantized;
    for (int i = 0; i < 2 * k_block.panels; ++i) {
      with_format<V>(*k_block.matrix, [&](const auto& format) {
        dequantize(format, k_block, k_block.first_col + i * kLanes, factors, dequantized);
      });
      visit(i / 2, i % 2, dequantized);
    }
  }

  template <class Format>
  [[gnu::noinline]] static void dequantize(const Format& source, const Columns& columns,
                                           std::int64_t first_col, const F* factors,
                                           Dequantized& out) {
    const Format format = source;
    const Columns k_block = columns;
    const size_t panel_bytes = k_block.matrix->blocks * block_bytes(format);
    const std::byte* const blocks = k_block.matrix->data + first_col / kBlock * block_bytes(format);
    const int offset = static_cast<int>(first_col % kBlock);
    for (int i = 0; i < k_block.blocks * kVectors; ++i) {
      // Past the last panel any panel will do, since the factors are zero.
      const std::int64_t panel =
          M::lesser(k_block.first_row + i * kLanes, k_block.rows - 1) / kRows;
      const std::byte* block = blocks + panel * panel_bytes;
      // Each vector prefetches its part of the next K-block.
      const size_t part = block_bytes(format) / (2 * kVectors);
      const std::byte* next =
          block + kKBlock / kRows * panel_bytes + (offset / kLanes * 2 + i % 2) * part;
      KBIT_UNROLL
      for (size_t at = 0; at < part; at += kLine) __builtin_prefetch(next + at, 0, 2);

      for (int eight = 0; eight < kLanes; eight += 8) {
        // Storing in between would make the compiler load the word and its scales again.
        F weights[8];
        const int first = (offset + eight) & ~7;
        if constexpr (requires { format.columns(block, first, 0, weights); }) {
          format.columns(block, first, i % 2, weights);
        } else {
          KBIT_UNROLL
          for (int k = 0; k < 8; ++k) weights[k] = format.column(block, first | k, i % 2);
        }
        const F factor = factors[i];
        KBIT_UNROLL
        for (int k = 0; k < 8; ++k) V::store(&out[eight + k][i * kLanes], weights[k] * factor);
      }
    }
  }

  /// Transforms and requantizes vector `v` of a panel's K-block.
  template <int Blocks>
  [[gnu::noinline]] static void round(Dequantized& dequantized, std::byte* panel, int v) {
    using Weights = typename BackwardGemm<V>::Weights;
    constexpr int kSharing = V::kInt16Sums ? 1 : Blocks;
    alignas(kLine) std::int8_t bytes[kLanes][Blocks * kBlock];
    F tops[Blocks / kSharing][kLanes];
    for (int k = 0; k < kLanes; ++k) {
      const Hadamard<V, Blocks> transformed(dequantized[k]);
      transformed.store(dequantized[k]);
      KBIT_UNROLL
      for (int i = 0; i < Blocks / kSharing; ++i)
        tops[i][k] = transformed.top(i * kSharing, kSharing);
    }
    float factors[Blocks / kSharing][kLanes];
    for (int i = 0; i < Blocks / kSharing; ++i) {
      const F top = V::max(M::max_of_each(tops[i]), V::splat(1e-30F));
      auto* scales = reinterpret_cast<float*>(panel + i * Weights::kBytes + Weights::kWordBytes);
      V::store(scales + v * kLanes,
               top * V::splat(1.0F / (kTableMax<V> * Hadamard<V, Blocks>::kPoints)));
      V::store(factors[i], V::splat(kTableMax<V>) / top);
    }
    for (int k = 0; k < kLanes; ++k) {
      KBIT_UNROLL
      for (int b = 0; b < Blocks; ++b)
        PrepareActivations<V>::round_values(
            dequantized[k] + b * kBlock, V::splat(factors[b / kSharing][k]), bytes[k] + b * kBlock);
    }
    constexpr int kQuads = kBlock / 4;
    const auto zero = splat_byte<V>(V::kZeroPoint);
    for (int quad = 0; quad < Blocks * kQuads; quad += kLanes) {
      // The words are transposed as if they were floats.
      F square[kLanes];
      KBIT_UNROLL
      for (int k = 0; k < kLanes; ++k)
        square[k] = V::as_float(V::add_bytes(V::load_ints(bytes[k] + 4 * quad), zero));
      M::transpose(square);
      auto* words = reinterpret_cast<float*>(panel + quad / kQuads * Weights::kBytes);
      KBIT_UNROLL
      for (int i = 0; i < kLanes; ++i)
        V::store(words + (quad % kQuads + i) * kRows + v * kLanes, square[i]);
    }
  }
};

}  // namespace kbit::cpu
