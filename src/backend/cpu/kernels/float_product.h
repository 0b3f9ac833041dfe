// Products of plain float matrices with any strides: adapters, and attention's backward pass.
#pragma once

#include "backend/cpu/kernels/vector_math.h"

namespace kbit::cpu {

/// With tiles of the result that are `Rows` by `Vectors`.
template <class V, int Rows, int Vectors>
struct FloatTiles {
  using F = typename V::F;
  using M = Math<V>;
  static constexpr int kLanes = V::kLanes;
  static constexpr std::int64_t kPanel = Vectors * kLanes;
  static constexpr std::int64_t kBufferFloats = 4096;

  /// A part of `b` stays in the first-level cache, and all rows of `a` pass over it.
  static void multiply(const FloatProduct& p) {
    const std::int64_t all_cols = (p.cols + kPanel - 1) / kPanel * kPanel;
    const std::int64_t depth_step =
        M::lesser(p.depth, kBufferFloats / M::lesser(all_cols, std::int64_t{64}));
    const std::int64_t col_step = kBufferFloats / depth_step / kPanel * kPanel;
    alignas(64) float buffer[kBufferFloats];
    for (std::int64_t k = 0; k < p.depth; k += depth_step) {
      const std::int64_t depth = M::lesser(depth_step, p.depth - k);
      for (std::int64_t col = 0; col < p.cols; col += col_step) {
        const std::int64_t cols = M::lesser(col_step, p.cols - col);
        Panels b{p.b.data + k * p.b.row_step + col, p.b.row_step, kPanel};
        if (cols % kPanel != 0 || !reads_in_place(p)) {
          pack(p, k, depth, col, cols, buffer);
          b = {buffer, kPanel, depth * kPanel};
        }
        for (std::int64_t row = 0; row < p.rows; row += Rows) {
          with_count<Rows>(
              static_cast<int>(M::lesser(p.rows - row, std::int64_t{Rows})), [&]<int R>(Count<R>) {
                tiles<R>(
                    {p.a.data + row * p.a.row_step + k * p.a.col_step, p.a.row_step, p.a.col_step},
                    b, depth, p.c + row * p.c_row_step + col, p.c_row_step, cols, p.adds || k > 0);
              });
        }
      }
    }
  }

 private:
  struct Panels {
    const float* data;
    std::int64_t row_step;
    std::int64_t panel_step;
  };

  /// Copying `b` does not pay for a few rows, unless its own rows would evict one another.
  static bool reads_in_place(const FloatProduct& p) {
    return p.factor == 1 && p.b.col_step == 1 && p.rows <= 48 && p.b.row_step % 128 != 0;
  }

  static void pack(const FloatProduct& p, std::int64_t first, std::int64_t depth, std::int64_t col,
                   std::int64_t cols, float* panels) {
    const F factor = V::splat(p.factor);
    const Strided b = p.b;
    for (std::int64_t k = 0; k < depth; ++k) {
      const float* from = b.data + (first + k) * b.row_step + col * b.col_step;
      for (std::int64_t i = 0; i < cols; i += kPanel) {
        float* to = panels + i * depth + k * kPanel;
        if (b.col_step == 1 && i + kPanel <= cols) {
          __builtin_prefetch(from + 8 * b.row_step + i);
          for (int j = 0; j < kPanel; j += kLanes) V::store(to + j, V::load(from + i + j) * factor);
        } else {
          for (std::int64_t j = 0; j < kPanel; ++j)
            to[j] = i + j < cols ? from[(i + j) * b.col_step] * p.factor : 0;
        }
      }
    }
  }

  template <int R>
  [[gnu::noinline]] static void tiles(Strided a, Panels b, std::int64_t depth, float* c,
                                      std::int64_t c_step, std::int64_t cols, bool adds) {
    for (; cols >= kPanel; cols -= kPanel, c += kPanel, b.data += b.panel_step) {
      KBIT_UNROLL
      for (int r = 0; r < R; ++r) __builtin_prefetch(c + (R + r) * c_step);
      tile<R>(a, b, depth, c, c_step, adds);
    }
    if (cols == 0) return;
    float edge[R][kPanel] = {};
    for (int r = 0; r < R && adds; ++r) std::memcpy(edge[r], c + r * c_step, cols * sizeof(float));
    tile<R>(a, b, depth, edge[0], kPanel, true);
    for (int r = 0; r < R; ++r) std::memcpy(c + r * c_step, edge[r], cols * sizeof(float));
  }

  template <int R>
  KBIT_INLINE static void tile(Strided a, Panels b, std::int64_t depth, float* c,
                               std::int64_t c_step, bool adds) {
    const auto each = [](const auto& visit) KBIT_LAMBDA {
      KBIT_UNROLL
      for (int r = 0; r < R; ++r) {
        KBIT_UNROLL
        for (int v = 0; v < Vectors; ++v) visit(r, v);
      }
    };
    F sums[R][Vectors];
    each([&](int r, int v) KBIT_LAMBDA {
      sums[r][v] = adds ? V::load(c + r * c_step + v * kLanes) : V::splat(0);
    });
    for (std::int64_t k = 0; k < depth; ++k, b.data += b.row_step, a.data += a.col_step) {
      each([&](int r, int v) KBIT_LAMBDA {
        sums[r][v] =
            V::fma(V::splat(a.data[r * a.row_step]), V::load(b.data + v * kLanes), sums[r][v]);
      });
    }
    each([&](int r, int v) KBIT_LAMBDA { V::store(c + r * c_step + v * kLanes, sums[r][v]); });
  }
};

template <class V>
void multiply_floats(const FloatProduct& product) {
  if constexpr (V::kLanes == 16) {
    // They come with 32 registers, and hold a usual adapter's whole rank.
    if (product.cols <= V::kLanes) return FloatTiles<V, 8, 1>::multiply(product);
    if (product.cols % 64 == 0) return FloatTiles<V, 6, 4>::multiply(product);
    FloatTiles<V, 8, 2>::multiply(product);
  } else {
    FloatTiles<V, 6, 2>::multiply(product);
  }
}

template <class V>
void transpose_floats(const Strided& matrix, std::int64_t rows, std::int64_t cols, float* out,
                      std::int64_t out_step) {
  constexpr int kLanes = V::kLanes;
  const Strided x = matrix;
  for (std::int64_t row = 0; row < rows; row += kLanes) {
    for (std::int64_t col = 0; col < cols; col += kLanes) {
      typename V::F square[kLanes];
      KBIT_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        square[i] = row + i < rows
                        ? Math<V>::load_some(x.data + (row + i) * x.row_step + col, cols - col)
                        : V::splat(0);
      }
      Math<V>::transpose(square);
      KBIT_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        if (col + i < cols)
          Math<V>::store_some(out + (col + i) * out_step + row, rows - row, square[i]);
      }
    }
  }
}

}  // namespace kbit::cpu
