// Kernels that pass once over a row of floats.
#pragma once

#include "backend/cpu/kernels/vector_math.h"

namespace kbit::cpu {

template <class V>
struct Rows {
  using F = typename V::F;
  using M = Math<V>;
  static constexpr int kLanes = V::kLanes;

  static Moments normalize(const float* x, const RowNorm& row_norm, float* y) {
    const RowNorm norm = row_norm;
    const std::int64_t count = norm.count;
    float mean = 0;
    if (norm.bias != nullptr) {
      F sum = V::splat(0);
      for (std::int64_t i = 0; i < count; i += kLanes) sum = sum + M::load_some(x + i, count - i);
      mean = V::first(M::sum_across(sum)) / static_cast<float>(count);
    }
    F squares = V::splat(0);
    for (std::int64_t i = 0; i < count; i += kLanes) {
      const F value = M::load_some(x + i, count - i, mean) - V::splat(mean);
      squares = V::fma(value, value, squares);
    }
    const float variance = V::first(M::sum_across(squares)) / static_cast<float>(count);
    const Moments moments{mean, 1 / __builtin_sqrtf(variance + norm.epsilon)};
    normalize_again(x, norm, moments, y);
    return moments;
  }

  static void normalize_again(const float* x, const RowNorm& row_norm, Moments moments, float* y) {
    const RowNorm norm = row_norm;
    for (std::int64_t i = 0; i < norm.count; i += kLanes) {
      const std::int64_t left = norm.count - i;
      const F centred = M::load_some(x + i, left) - V::splat(moments.mean);
      F value = centred * V::splat(moments.inverse_deviation) * M::load_some(norm.weight + i, left);
      if (norm.bias != nullptr) value = value + M::load_some(norm.bias + i, left);
      M::store_some(y + i, left, value);
    }
  }

  static void scale_add(const float* x, float factor, const float* other, std::int64_t count,
                        float* y) {
    for (std::int64_t i = 0; i < count; i += kLanes) {
      const std::int64_t left = count - i;
      const F rest = other != nullptr ? M::load_some(other + i, left) : V::splat(0);
      M::store_some(y + i, left, V::fma(M::load_some(x + i, left), V::splat(factor), rest));
    }
  }

  static void finish(const Epilogue& epilogue) {
    const Epilogue e = epilogue;
    for (std::int64_t i = 0; i < e.count; i += kLanes) {
      const std::int64_t left = e.count - i;
      const auto value_of = [&](const Projected& part) KBIT_LAMBDA {
        F value = M::load_some(part.values + i, left);
        if (part.gain != nullptr) value = value * M::load_some(part.gain + i, left);
        return part.bias != nullptr ? value + M::load_some(part.bias + i, left) : value;
      };
      F y = M::activate(e.activation, value_of(e.y));
      if (e.up.values != nullptr) y = y * value_of(e.up);
      if (e.cap != 0) y = M::capped(y, e.cap);
      if (e.residual != nullptr) y = y + M::load_some(e.residual + i, left);
      if (e.bypasses_caches && left >= kLanes) {
        M::store_far(e.out + i, y);
      } else {
        M::store_some(e.out + i, left, y);
      }
    }
  }

  static void rotate_neighbours(float* x, int heads, int head_dim, const float* table, int pairs,
                                float turn) {
    for (int i = 0; i < 2 * pairs; i += kLanes) {
      const int left = 2 * pairs - i;
      float cosines[kLanes] = {};
      float sines[kLanes] = {};
      for (int j = 0; j < M::lesser(left, kLanes); ++j) {
        cosines[j] = table[(i + j) / 2];
        sines[j] = table[pairs + (i + j) / 2] * (j % 2 == 0 ? -turn : turn);
      }
      for (int head = 0; head < heads; ++head) {
        float* at = x + head * head_dim + i;
        const F values = M::load_some(at, left);
        M::store_some(at, left,
                      values * V::load(cosines) + V::template swap<1>(values) * V::load(sines));
      }
    }
  }

  static void rotate_halves(float* x, int heads, int head_dim, const float* table, int pairs,
                            float turn) {
    for (int head = 0; head < heads; ++head, x += head_dim) {
      for (int i = 0; i < pairs; i += kLanes) {
        const int left = pairs - i;
        const F cos = M::load_some(table + i, left);
        const F sin = M::load_some(table + pairs + i, left) * V::splat(turn);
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
};

}  // namespace kbit::cpu
