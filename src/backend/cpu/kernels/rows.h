// Kernels that pass once over a row of floats.
#pragma once

#include "backend/cpu/kernels/vector_math.h"

namespace kbit::cpu {

template <class V>
struct Rows {
  using F = typename V::F;
  using M = Math<V>;
  static constexpr int kLanes = V::kLanes;

  static void rms_norm(const float* x, const float* weight, float epsilon, std::int64_t count,
                       float* y) {
    F squares = V::splat(0);
    for (std::int64_t i = 0; i < count; i += kLanes) {
      const F value = M::load_some(x + i, count - i);
      squares = V::fma(value, value, squares);
    }
    const float mean = V::first(M::sum_across(squares)) / static_cast<float>(count);
    const F inverse = V::splat(1 / __builtin_sqrtf(mean + epsilon));
    for (std::int64_t i = 0; i < count; i += kLanes) {
      const std::int64_t left = count - i;
      M::store_some(y + i, left,
                    M::load_some(x + i, left) * inverse * M::load_some(weight + i, left));
    }
  }

  static void finish(const Epilogue& epilogue) {
    const Epilogue e = epilogue;
    for (std::int64_t i = 0; i < e.count; i += kLanes) {
      const std::int64_t left = e.count - i;
      F y = V::load(e.y + i);
      if (e.bias != nullptr) y = y + M::load_some(e.bias + i, left);
      if (e.gate != nullptr) {
        F gate = V::load(e.gate + i);
        if (e.gate_bias != nullptr) gate = gate + M::load_some(e.gate_bias + i, left);
        y = y * (gate / (V::splat(1) + M::exp(V::splat(0) - gate)));
      }
      if (e.residual != nullptr) y = y + M::load_some(e.residual + i, left);
      M::store_some(e.out + i, left, y);
    }
  }

  static void rotate(float* x, int heads, int head_dim, const float* table, int pairs) {
    for (int head = 0; head < heads; ++head, x += head_dim) {
      for (int i = 0; i < pairs; i += kLanes) {
        const int left = pairs - i;
        const F cos = M::load_some(table + i, left);
        const F sin = M::load_some(table + pairs + i, left);
        const F a = M::load_some(x + i, left);
        const F b = M::load_some(x + pairs + i, left);
        M::store_some(x + i, left, a * cos - b * sin);
        M::store_some(x + pairs + i, left, b * cos + a * sin);
      }
    }
  }

  static float largest(const float* x, std::int64_t count) {
    F top = V::splat(-kInfinity);
    // Magnitudes cannot cancel, so their sum is NaN only if a value is.
    F magnitude = V::splat(0);
    for (std::int64_t i = 0; i < count; i += kLanes) {
      const F value = M::load_some(x + i, count - i, -kInfinity);
      top = V::max(top, value);
      magnitude = magnitude + V::abs(value);
    }
    const float total = V::first(M::sum_across(magnitude));
    return __builtin_isnan(total) ? total : V::first(M::max_across(top));
  }

  static float sum_exp(const float* x, std::int64_t count, float top, float factor, float least) {
    // Summing in runs keeps the many tiny terms of a vocabulary from being rounded away.
    constexpr std::int64_t kRun = 512;
    double total = 0;
    for (std::int64_t first = 0; first < count; first += kRun) {
      F sum = V::splat(0);
      for (std::int64_t i = first; i < M::lesser(count, first + kRun); i += kLanes) {
        const F value = M::load_some(x + i, count - i, -kInfinity);
        const F term = M::exp((value - V::splat(top)) * V::splat(factor));
        sum = sum + V::if_greater(V::splat(least), value, V::splat(0), term);
      }
      total += V::first(M::sum_across(sum));
    }
    return static_cast<float>(total);
  }

  static std::int64_t find_at_least(const float* x, std::int64_t from, std::int64_t count,
                                    float least) {
    for (std::int64_t i = from; i < count; i += kLanes) {
      const unsigned below = V::greater_bits(V::splat(least), M::load_some(x + i, count - i));
      const int lane = __builtin_ctz(~below);
      if (lane < kLanes) return M::lesser(i + lane, count);
    }
    return count;
  }

  static float stream(const float* x, std::int64_t count) {
    constexpr int kStreams = 4;
    constexpr int kLine = 16;
    const std::int64_t length = count / kStreams;
    F sums[kStreams];
    for (F& sum : sums) sum = V::splat(0);
    for (std::int64_t i = 0; i < length; i += kLine) {
      KBIT_UNROLL
      for (int s = 0; s < kStreams; ++s) {
        const float* line = x + s * length + i;
        __builtin_prefetch(line + 256);
        for (int j = 0; j < kLine; j += kLanes) sums[s] = sums[s] + V::load(line + j);
      }
    }
    return V::first(M::sum_across(sums[0] + sums[1] + sums[2] + sums[3]));
  }
};

}  // namespace kbit::cpu
