// The float32 GEMM on unpacked matrices with any strides, for LoRA, attention's backward pass and
// GPTQ:
//
//   c[rows][cols] (+)= factor · a[rows][depth] · b[depth][cols]
//
// It packs panels of b into the L1 cache, and accumulates a tile of c in registers by broadcast and
// FMA.
#pragma once

#include "backend/cpu/kernels/vector_math.h"

namespace kbit::cpu {

/// Calls `step` `count` times, at least once, and issues prefetches about as fast as memory can
/// follow.
template <class Step>
KBIT_INLINE void with_prefetches(std::int64_t count, PrefetchQueue* prefetches, const Step& step) {
  constexpr std::int64_t kStepsPerPrefetch = 8;
  do {
    issue_prefetch(prefetches);
    const std::int64_t left =
        prefetches != nullptr && count > kStepsPerPrefetch ? count - kStepsPerPrefetch : 0;
    do step();
    while (--count > left);
  } while (count > 0);
}

/// The GEMM with register tiles of `Rows` by `Vectors`.
template <class V, int Rows, int Vectors>
struct FloatGemm {
  using F = typename V::F;
  using M = Math<V>;
  static constexpr int kLanes = V::kLanes;
  static constexpr std::int64_t kPanel = Vectors * kLanes;
  static constexpr std::int64_t kBufferFloats = 4096;

  /// A part of `b` stays in the L1 cache, and all rows of `a` pass over it.
  static void multiply(const GemmArgs& p) {
    const std::int64_t all_cols = (p.cols + kPanel - 1) / kPanel * kPanel;
    const std::int64_t depth_step =
        M::lesser(p.depth, kBufferFloats / M::lesser(all_cols, std::int64_t{64}));
    const std::int64_t col_step = kBufferFloats / depth_step / kPanel * kPanel;
    alignas(64) float buffer[kBufferFloats];
    for (std::int64_t k = 0; k < p.depth; k += depth_step) {
      const std::int64_t depth = M::lesser(depth_step, p.depth - k);
      for (std::int64_t col = 0; col < p.cols; col += col_step) {
        const std::int64_t cols = M::lesser(col_step, p.cols - col);
        Panels b{p.b.data + k * p.b.row_step + col, p.b.row_step, kPanel, depth, p.adds || k > 0};
        if (cols % kPanel != 0 || !reads_in_place(p)) {
          pack(p, k, depth, col, cols, buffer);
          b = {buffer, kPanel, depth * kPanel, depth, b.adds};
        }
        for (std::int64_t row = 0; row < p.rows; row += Rows) {
          const float* a = p.a.data + row * p.a.row_step + k * p.a.col_step;
          with_count<Rows>(
              static_cast<int>(M::lesser(p.rows - row, std::int64_t{Rows})),
              [&]<int R>(Count<R>) { tiles<R>(p, a, b, p.c + row * p.c_row_step + col, cols); });
        }
      }
    }
  }

 private:
  struct Panels {
    const float* data;
    std::int64_t row_step;
    std::int64_t panel_step;
    std::int64_t depth;
    bool adds;
  };

  /// Packing `b` does not pay for a few rows of `a`, unless its own rows would evict one another.
  static bool reads_in_place(const GemmArgs& p) {
    return p.factor == 1 && p.b.col_step == 1 && p.rows <= 64 && p.b.row_step % 128 != 0;
  }

  static void pack(const GemmArgs& p, std::int64_t first, std::int64_t depth, std::int64_t col,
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
  [[gnu::noinline]] static void tiles(const GemmArgs& p, const float* a, const Panels& panels,
                                      float* c, std::int64_t cols) {
    const std::int64_t c_step = p.c_row_step;
    const float* b = panels.data;
    for (; cols >= kPanel; cols -= kPanel, c += kPanel, b += panels.panel_step) {
      KBIT_UNROLL
      for (int r = 0; r < R; ++r) __builtin_prefetch(c + (R + r) * c_step);
      tile<R>(p, a, panels, b, c, c_step);
    }
    if (cols == 0) return;
    float edge[R][kPanel] = {};
    for (int r = 0; r < R && panels.adds; ++r)
      std::memcpy(edge[r], c + r * c_step, cols * sizeof(float));
    tile<R>(p, a, panels, b, edge[0], kPanel);
    for (int r = 0; r < R; ++r) std::memcpy(c + r * c_step, edge[r], cols * sizeof(float));
  }

  template <int R>
  KBIT_INLINE static void tile(const GemmArgs& p, const float* a, const Panels& panels,
                               const float* b, float* c, std::int64_t c_step) {
    const auto each = [](const auto& visit) KBIT_LAMBDA {
      KBIT_UNROLL
      for (int r = 0; r < R; ++r) {
        KBIT_UNROLL
        for (int v = 0; v < Vectors; ++v) visit(r, v);
      }
    };
    F sums[R][Vectors];
    each([&](int r, int v) KBIT_LAMBDA {
      sums[r][v] = panels.adds ? V::load(c + r * c_step + v * kLanes) : V::splat(0);
    });
    const Strided left = p.a;
    const std::int64_t b_step = panels.row_step;
    with_prefetches(panels.depth, p.prefetches, [&]() KBIT_LAMBDA {
      each([&](int r, int v) KBIT_LAMBDA {
        sums[r][v] = V::fma(V::splat(a[r * left.row_step]), V::load(b + v * kLanes), sums[r][v]);
      });
      a += left.col_step;
      b += b_step;
    });
    each([&](int r, int v) KBIT_LAMBDA { V::store(c + r * c_step + v * kLanes, sums[r][v]); });
  }
};

/// The GEMM for a result that is one vector wide. A broadcast would serve only one FMA, and loads
/// would be the limit. So it broadcasts four values of a row of `a`, and `arrange` repacks `b` to
/// match.
template <class V>
struct NarrowGemm {
  using F = typename V::F;
  using M = Math<V>;
  static constexpr int kRows = 6;
  static constexpr std::int64_t kMaxDepth = 320;

  static const float* arrange(const Strided& b, std::int64_t depth, std::int64_t cols, float* out) {
    if (V::kLanes != kNarrowColumns || cols > V::kLanes || depth % 4 != 0) return nullptr;
    for (std::int64_t i = 0; i < depth; i += 4) {
      F rows[4];
      KBIT_UNROLL
      for (int k = 0; k < 4; ++k) rows[k] = M::load_some(b.data + (i + k) * b.row_step, cols);
      M::transpose(rows);
      KBIT_UNROLL
      for (int k = 0; k < 4; ++k) V::store(out + (i + k) * V::kLanes, rows[k]);
    }
    return out;
  }

  static void multiply(const GemmArgs& p) {
    for (std::int64_t first = 0; first < p.depth; first += kMaxDepth) {
      for (std::int64_t row = 0; row < p.rows; row += kRows) {
        with_count<kRows>(static_cast<int>(M::lesser(p.rows - row, std::int64_t{kRows})),
                          [&]<int R>(Count<R>) { tile<R>(p, row, first); });
      }
    }
  }

 private:
  template <int R>
  [[gnu::noinline]] static void tile(const GemmArgs& p, std::int64_t row, std::int64_t first) {
    const std::int64_t count = M::lesser(kMaxDepth, p.depth - first) / 4;
    const float* b = p.arranged + first * V::kLanes;
    const float* a = p.a.data + row * p.a.row_step + first;
    F sums[R][4];
    KBIT_UNROLL
    for (int r = 0; r < R; ++r) sums[r][0] = sums[r][1] = sums[r][2] = sums[r][3] = V::splat(0);
    const std::int64_t row_step = p.a.row_step;
    with_prefetches(count, p.prefetches, [&]() KBIT_LAMBDA {
      KBIT_UNROLL
      for (int r = 0; r < R; ++r) {
        const F values = V::splat_four(a + r * row_step);
        KBIT_UNROLL
        for (int v = 0; v < 4; ++v)
          sums[r][v] = V::fma(values, V::load(b + v * V::kLanes), sums[r][v]);
      }
      a += 4;
      b += 4 * V::kLanes;
    });
    KBIT_UNROLL
    for (int r = 0; r < R; ++r) {
      M::transpose(sums[r]);
      float* c = p.c + (row + r) * p.c_row_step;
      const F before = p.adds || first > 0 ? M::load_some(c, p.cols) : V::splat(0);
      const F sum = (sums[r][0] + sums[r][1]) + (sums[r][2] + sums[r][3]);
      M::store_some(c, p.cols, V::fma(sum, V::splat(p.factor), before));
    }
  }
};

template <class V>
void float_gemm(const GemmArgs& args) {
  if constexpr (V::kLanes == 16) {
    // Sixteen lanes come with 32 registers, and hold a typical LoRA rank in one vector.
    if (args.arranged != nullptr) return NarrowGemm<V>::multiply(args);
    if (args.cols <= V::kLanes) return FloatGemm<V, 8, 1>::multiply(args);
    if (args.cols % 64 == 0) return FloatGemm<V, 6, 4>::multiply(args);
    GemmArgs part = args;
    part.cols = args.cols / 64 * 64;
    if (part.cols > 0) FloatGemm<V, 6, 4>::multiply(part);
    part.b.data += part.cols * part.b.col_step;
    part.c += part.cols;
    part.cols = args.cols - part.cols;
    FloatGemm<V, 8, 2>::multiply(part);
  } else {
    FloatGemm<V, 6, 2>::multiply(args);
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
