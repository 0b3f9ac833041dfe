// The int16 GEMM, for attention and LoRA's updates in training:
//
//   c[i][j] (+)= scale_a[i] · scale_b[j] · Σₖ a[i][k] · b[k][j]     a and b in int16, sums in int32
//
// Each row of a and each column of b is scaled to an L2 norm just under 2¹⁵, so by Cauchy-Schwarz
// no sum overflows. Two neighbours along k share a 32-bit word: a is [rows][depth / 2] words, and b
// is [depth / 2][cols].
#pragma once

#include "backend/cpu/kernels/matmul/line_prefetcher.h"
#include "backend/cpu/kernels/vector_math.h"

namespace kbit::cpu {

template <class V>
class Int16Gemm {
 public:
  static void quantize_rows(const Int16Operand& rounding) {
    if (rounding.cols == kAttentionTile) return quantize_rows_of(rounding, Count<kAttentionTile>());
    quantize_rows_of(rounding, rounding.cols);
  }

  static void quantize_columns(const Int16Operand& rounding) {
    const Int16Operand r = rounding;
    for_columns<4>(r.cols, [&]<int Vectors>(Count<Vectors>, std::int64_t col, std::int64_t count)
                               KBIT_LAMBDA { quantize_some_columns<Vectors>(r, col, count); });
  }

  /// A panel of `b` stays in the L1 cache, and all rows of `a` pass over it.
  static void multiply(const GemmArgs& p) {
    const std::int64_t words = (p.depth + 1) / 2;
    // Two tiles of four rows keep the core busier than one of six and one of two.
    const bool ends_in_fours = p.rows > kTileRows && p.rows % kTileRows == 2;
    const int last_rows = ends_in_fours ? 4 : static_cast<int>(p.rows % kTileRows);
    const std::int64_t whole = p.rows - (ends_in_fours ? 8 : last_rows);
    LinePrefetcher<V> ahead{static_cast<const std::byte*>(p.ahead),
                            p.ahead_bytes > 0 ? lines_per_tile(p) : 0};
    for (std::int64_t first = 0; first < words; first += kMaxWords) {
      for_columns<kTileVectors>(p.cols, [&]<int Vectors>(Count<Vectors>, std::int64_t col,
                                                         std::int64_t count) KBIT_LAMBDA {
        const Panel panel{first, M::lesser(kMaxWords, words - first), col, count};
        if (whole > 0) tiles<kTileRows, Vectors>(p, panel, 0, whole, ahead);
        if (last_rows == 0) return;
        with_count<kTileRows - 1>(last_rows, [&]<int Rows>(Count<Rows>) {
          tiles<Rows, Vectors>(p, panel, whole, p.rows, ahead);
        });
      });
    }
  }

 private:
  using F = typename V::F;
  using I = typename V::I;
  using M = Math<V>;
  static constexpr int kLanes = V::kLanes;
  static constexpr int kTileRows = 6;
  /// A tile's width in vectors. Instruction sets with sixteen lanes have 32 registers.
  static constexpr int kTileVectors = kLanes / 4;
  /// The most words of depth in a panel.
  static constexpr std::int64_t kMaxWords = 72;
  /// The norm that a row or a column is scaled to. No value is larger than that, and no partial sum
  /// of a dot product is larger than its square, at any depth.
  static constexpr float kLength = 32700;
  /// Keeps sums of squares from being subnormal, which is slow, and factors finite.
  static constexpr float kMinSquare = 1e-37F;

  struct Panel {
    std::int64_t first_word;
    std::int64_t words;
    std::int64_t col;
    /// The `count` that `for_columns` gave.
    std::int64_t count;
  };

  /// How much of `p.ahead` each tile prefetches.
  static int lines_per_tile(const GemmArgs& p) {
    const auto parts = [](std::int64_t size, std::int64_t part) { return (size - 1) / part + 1; };
    const std::int64_t count = parts(p.rows, kTileRows) * parts(p.cols, kTileVectors * kLanes) *
                               parts(p.depth, 2 * kMaxWords);
    return static_cast<int>(parts(p.ahead_bytes, count * static_cast<std::int64_t>(kLine)));
  }

  /// Calls `visit(Count<vectors>(), first, count)`. Only a lone vector has a `count` below kLanes.
  template <int Most, class Visitor>
  KBIT_INLINE static void for_columns(std::int64_t cols, const Visitor& visit,
                                      std::int64_t col = 0) {
    if constexpr (Most == 1) {
      for (; col < cols; col += kLanes) visit(Count<1>(), col, cols - col);
    } else {
      for (; col + Most * kLanes <= cols; col += Most * kLanes) visit(Count<Most>(), col, kLanes);
      for_columns<Most / 2>(cols, visit, col);
    }
  }

  /// Calls `visit(j, count - j)` for the multiples of Step below `count`. A constant count unrolls.
  template <int Step, class Visitor>
  KBIT_INLINE static void for_steps(std::int64_t count, const Visitor& visit) {
    for (std::int64_t j = 0; j < count; j += Step) visit(j, count - j);
  }
  template <int Step, int N, class Visitor>
  KBIT_INLINE static void for_steps(Count<N>, const Visitor& visit) {
    KBIT_UNROLL
    for (int j = 0; j < N; j += Step) visit(j, N - j);
  }

  KBIT_INLINE static F squares(const float* x, auto count) {
    F sum = V::splat(kMinSquare);
    for_steps<kLanes>(count, [&](std::int64_t j, std::int64_t left) KBIT_LAMBDA {
      const F value = M::load_some(x + j, left);
      sum = V::fma(value, value, sum);
    });
    return sum;
  }

  /// Stores the scales, and returns their reciprocals. A value that is not finite gives a scale
  /// that is not finite.
  KBIT_INLINE static F store_scales(const F& squares, float* scales, std::int64_t count) {
    const F scale = V::sqrt(squares) * V::splat(1 / kLength);
    M::store_some(scales, count, scale);
    return V::splat(1) / scale;
  }

  /// `cols` is `r.cols`, as a number or as a Count.
  static void quantize_rows_of(const Int16Operand& rounding, auto cols) {
    const Int16Operand r = rounding;
    for (std::int64_t first = 0; first < r.rows; first += kLanes) {
      const std::int64_t rows = M::lesser(std::int64_t{kLanes}, r.rows - first);
      F sums[kLanes];
      KBIT_UNROLL
      for (int i = 0; i < kLanes; ++i)
        sums[i] = i < rows ? squares(r.x + (first + i) * r.step, cols) : V::splat(1);
      float factors[kLanes];
      V::store(factors, store_scales(M::sum_of_each(sums), r.scales + first, rows));
      for (std::int64_t i = 0; i < rows; ++i) {
        const float* x = r.x + (first + i) * r.step;
        float* out = r.words + (first + i) * r.word_step;
        const F factor = V::splat(factors[i]);
        for_steps<2 * kLanes>(cols, [&](std::int64_t j, std::int64_t left) KBIT_LAMBDA {
          const I low = V::round(M::load_some(x + j, left) * factor);
          const I high = left > kLanes
                             ? V::round(M::load_some(x + j + kLanes, left - kLanes) * factor)
                             : V::splat_int(0);
          V::store_ints(out + j / 2, V::pack_int16(low, high));
        });
      }
    }
  }

  template <int Vectors>
  KBIT_INLINE static void quantize_some_columns(const Int16Operand& r, std::int64_t col,
                                                std::int64_t count) {
    const auto each = [](const auto& visit) KBIT_LAMBDA {
      KBIT_UNROLL
      for (int v = 0; v < Vectors; ++v) visit(v);
    };
    const auto load = [&](std::int64_t row, int v) KBIT_LAMBDA {
      return M::load_some(r.x + row * r.step + col + v * kLanes, count);
    };
    F factors[Vectors];
    each([&](int v) KBIT_LAMBDA { factors[v] = V::splat(kMinSquare); });
    for (std::int64_t row = 0; row < r.rows; ++row)
      each([&](int v) KBIT_LAMBDA { factors[v] = V::fma(load(row, v), load(row, v), factors[v]); });
    each([&](int v) KBIT_LAMBDA {
      factors[v] = store_scales(factors[v], r.scales + col + v * kLanes, count);
    });
    float* out = r.words + col;
    const auto round = [&](std::int64_t row, int v)
                           KBIT_LAMBDA { return V::round(load(row, v) * factors[v]); };
    const auto low = [&](std::int64_t row, int v)
                         KBIT_LAMBDA { return V::bit_and(round(row, v), V::splat_int(0xFFFF)); };
    for (std::int64_t row = 0; row + 1 < r.rows; row += 2, out += r.word_step) {
      each([&](int v) KBIT_LAMBDA {
        V::store_ints(out + v * kLanes, V::add(low(row, v), V::shift_left(round(row + 1, v), 16)));
      });
    }
    if (r.rows % 2 == 1)
      each([&](int v) KBIT_LAMBDA { V::store_ints(out + v * kLanes, low(r.rows - 1, v)); });
  }

  /// Multiplies the rows of `a` from `row` to `end` with a panel of `b`, Rows at a time.
  template <int Rows, int Vectors>
  [[gnu::noinline]] static void tiles(const GemmArgs& p, const Panel& panel, std::int64_t row,
                                      std::int64_t end, LinePrefetcher<V>& ahead) {
    const auto each = [](const auto& visit) KBIT_LAMBDA {
      KBIT_UNROLL
      for (int r = 0; r < Rows; ++r) {
        KBIT_UNROLL
        for (int v = 0; v < Vectors; ++v) visit(r, v);
      }
    };
    const std::int64_t count = Vectors > 1 ? kLanes : panel.count;
    const Strided left = p.a;
    const Strided right = p.b;
    const std::int64_t c_step = p.c_row_step;
    const bool adds = p.adds || panel.first_word > 0;
    const float* first_a = left.data + row * left.row_step + panel.first_word * left.col_step;
    const float* const first_b = right.data + panel.first_word * right.row_step + panel.col;
    const float* const end_b = first_b + panel.words * right.row_step;
    const float* const b_scales = right.scales + panel.col;
    float* c = p.c + row * c_step + panel.col;
    for (; row < end; row += Rows, first_a += Rows * left.row_step) {
      I sums[Rows][Vectors];
      each([&](int r, int v) KBIT_LAMBDA { sums[r][v] = V::splat_int(0); });
      issue_prefetch(p.prefetches);
      ahead.step();
      const float* a = first_a;
      const float* b = first_b;
      do {
        each([&](int r, int v) KBIT_LAMBDA {
          sums[r][v] = V::dot_int16(sums[r][v], V::splat_word(a + r * left.row_step),
                                    V::as_ints(M::load_some(b + v * kLanes, count)));
        });
        a += left.col_step;
        b += right.row_step;
      } while (b != end_b);
      // After a branch, converting would make GCC keep a second copy of each sum.
      F totals[Rows][Vectors];
      each([&](int r, int v) KBIT_LAMBDA { totals[r][v] = V::to_float(sums[r][v]); });
      issue_prefetch(p.prefetches);

      F scales[Vectors];
      KBIT_UNROLL
      for (int v = 0; v < Vectors; ++v) scales[v] = M::load_some(b_scales + v * kLanes, count);
      const auto add_to = [&](const auto& before) KBIT_LAMBDA {
        KBIT_UNROLL
        for (int r = 0; r < Rows; ++r, c += c_step) {
          const F own = V::splat(left.scales[row + r]);
          KBIT_UNROLL
          for (int v = 0; v < Vectors; ++v) {
            float* at = c + v * kLanes;
            M::store_some(at, count, V::fma(totals[r][v] * own, scales[v], before(at)));
          }
        }
      };
      if (adds) {
        add_to([&](const float* at) KBIT_LAMBDA { return M::load_some(at, count); });
      } else {
        add_to([](const float*) KBIT_LAMBDA { return V::splat(0); });
      }
    }
  }
};

template <class V>
constexpr Int16GemmKernels int16_gemm_kernels() {
  if constexpr (requires { &V::dot_int16; }) {
    return {Int16Gemm<V>::quantize_rows, Int16Gemm<V>::quantize_columns, Int16Gemm<V>::multiply};
  } else {
    return {};
  }
}

}  // namespace kbit::cpu
