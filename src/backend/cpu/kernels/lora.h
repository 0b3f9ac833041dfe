// The two small matmuls of LoRA inference (Hu et al., 2021), named as in Punica and vLLM:
//
//   shrink   middle[tokens][rank] = scale · x[tokens][cols] · A[rank][cols]ᵀ
//   expand   out[tokens][cols]   += middle[tokens][rank] · B[cols][rank]ᵀ
//
// A is row-major, and B is packed as [vector of outputs][rank][lane]. An output's order of
// additions does not depend on the tile that computes it.
#pragma once

#include "backend/cpu/kernels/vector_math.h"

namespace kbit::cpu {

template <class V>
struct LoraKernels {
  using F = typename V::F;
  using M = Math<V>;
  static constexpr int kLanes = V::kLanes;
  static constexpr int kTokens = 4;
  /// Vectors of sums for each token, as far as the registers go.
  static constexpr int kWide = kLanes / 4;

  static void shrink(const LoraShrinkArgs& p) {
    for (int token = 0; token < p.tokens; token += kTokens) {
      with_count<kTokens>(p.tokens - token, [&]<int T>(Count<T>) {
        int rank = 0;
        for (; rank + kWide <= p.rank; rank += kWide) shrink_tile<T, kWide>(p, token, rank);
        for (; rank < p.rank; ++rank) shrink_tile<T, 1>(p, token, rank);
      });
    }
  }

  static void expand(const LoraExpandArgs& p) {
    std::int64_t col = 0;
    const auto columns = [&]<int C>(Count<C>) {
      for (; col + C * kLanes <= p.cols; col += C * kLanes) {
        for (int token = 0; token < p.tokens; token += kTokens) {
          with_count<kTokens>(p.tokens - token,
                              [&]<int T>(Count<T>) { expand_tile<T, C>(p, token, col); });
        }
      }
    };
    columns(Count<kWide>());
    columns(Count<1>());
  }

 private:
  template <int T, int R>
  [[gnu::noinline]] static void shrink_tile(const LoraShrinkArgs& p, int token, int rank) {
    const std::int64_t cols = p.cols;
    const float* x = p.x + token * cols;
    const float* a = p.a + rank * cols;
    F sums[T][R];
    KBIT_UNROLL
    for (int i = 0; i < T * R; ++i) sums[i / R][i % R] = V::splat(0);
    const auto add = [&](std::int64_t col, std::int64_t count) KBIT_LAMBDA {
      F factors[R];
      KBIT_UNROLL
      for (int r = 0; r < R; ++r) factors[r] = M::load_some(a + r * cols + col, count);
      KBIT_UNROLL
      for (int t = 0; t < T; ++t) {
        const F values = M::load_some(x + t * cols + col, count);
        KBIT_UNROLL
        for (int r = 0; r < R; ++r) sums[t][r] = V::fma(values, factors[r], sums[t][r]);
      }
    };
    std::int64_t col = 0;
    for (; col + kLanes <= cols; col += kLanes) add(col, kLanes);
    if (col < cols) add(col, cols - col);
    KBIT_UNROLL
    for (int i = 0; i < T * R; ++i) {
      p.middle[(token + i / R) * p.rank + rank + i % R] =
          V::first(M::sum_across(sums[i / R][i % R])) * p.scale;
    }
  }

  template <int T, int C>
  KBIT_INLINE static void expand_tile(const LoraExpandArgs& p, int token, std::int64_t col) {
    const int rank = p.rank;
    const float* middle = p.middle + token * rank;
    const float* b = p.b + col * rank;
    F sums[T][C];
    KBIT_UNROLL
    for (int i = 0; i < T * C; ++i) sums[i / C][i % C] = V::splat(0);
    for (int r = 0; r < rank; ++r) {
      F factors[C];
      KBIT_UNROLL
      for (int c = 0; c < C; ++c) factors[c] = V::load(b + (c * rank + r) * kLanes);
      KBIT_UNROLL
      for (int t = 0; t < T; ++t) {
        const F value = V::splat(middle[t * rank + r]);
        KBIT_UNROLL
        for (int c = 0; c < C; ++c) sums[t][c] = V::fma(value, factors[c], sums[t][c]);
      }
    }
    KBIT_UNROLL
    for (int i = 0; i < T * C; ++i) {
      float* out = p.out + (token + i / C) * p.stride + col + i % C * kLanes;
      V::store(out, V::load(out) + sums[i / C][i % C]);
    }
  }
};

}  // namespace kbit::cpu
