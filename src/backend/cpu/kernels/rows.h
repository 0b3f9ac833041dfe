// Kernels that pass once over a row of floats.
#pragma once

#include "backend/cpu/kernels/vector_math.h"

namespace kbit::cpu {

template <class V>
struct Rows {
  using F = typename V::F;
  using M = Math<V>;
  static constexpr int kLanes = V::kLanes;

  static NormStats normalize(const float* x, const RowNorm& row_norm, float* y) {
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
    const NormStats moments{mean, 1 / __builtin_sqrtf(variance + norm.epsilon)};
    normalize_again(x, norm, moments, y);
    return moments;
  }

  static void normalize_again(const float* x, const RowNorm& row_norm, NormStats moments,
                              float* y) {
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

  static void apply_epilogue(const Epilogue& e) {
    // Several vectors share the cost of testing the options.
    constexpr int kTogether = 4;
    std::int64_t i = 0;
    for (; i + kTogether * kLanes <= e.count; i += kTogether * kLanes)
      epilogue_vectors<kTogether>(e, i, kLanes);
    for (; i < e.count; i += kLanes) epilogue_vectors<1>(e, i, e.count - i);
  }

  /// Each vector has `count` values, or is whole if that is more.
  template <int Vectors>
  KBIT_INLINE static void epilogue_vectors(const Epilogue& e, std::int64_t first,
                                           std::int64_t count) {
    const auto each = [](const auto& visit) KBIT_LAMBDA {
      KBIT_UNROLL
      for (int v = 0; v < Vectors; ++v) visit(v);
    };
    const auto load = [&](const float* row, int v)
                          KBIT_LAMBDA { return M::load_some(row + first + v * kLanes, count); };
    const auto read = [&](const Projected& part, F(&to)[Vectors]) KBIT_LAMBDA {
      each([&](int v) KBIT_LAMBDA { to[v] = load(part.values, v); });
      if (part.gain != nullptr)
        each([&](int v) KBIT_LAMBDA { to[v] = to[v] * load(part.gain, v); });
      if (part.bias != nullptr)
        each([&](int v) KBIT_LAMBDA { to[v] = to[v] + load(part.bias, v); });
    };
    F y[Vectors];
    read(e.y, y);
    if (const Activation activation = e.activation; activation != Activation::none)
      each([&](int v) KBIT_LAMBDA { y[v] = M::activate(activation, y[v]); });
    if (e.up.values != nullptr) {
      F up[Vectors];
      read(e.up, up);
      each([&](int v) KBIT_LAMBDA { y[v] = y[v] * up[v]; });
    }
    if (e.softcap != 0) each([&](int v) KBIT_LAMBDA { y[v] = M::apply_softcap(y[v], e.softcap); });
    if (e.residual != nullptr) each([&](int v) KBIT_LAMBDA { y[v] = y[v] + load(e.residual, v); });
    float* out = e.out + first;
    if (e.bypasses_caches && count >= kLanes) {
      each([&](int v) KBIT_LAMBDA { M::store_streaming(out + v * kLanes, y[v]); });
    } else {
      each([&](int v) KBIT_LAMBDA { M::store_some(out + v * kLanes, count, y[v]); });
    }
  }

  static void rope_interleaved(float* x, int heads, int head_dim, const float* table, int pairs,
                               float direction) {
    for (int i = 0; i < 2 * pairs; i += kLanes) {
      const int left = 2 * pairs - i;
      float cosines[kLanes] = {};
      float sines[kLanes] = {};
      for (int j = 0; j < M::lesser(left, kLanes); ++j) {
        cosines[j] = table[(i + j) / 2];
        sines[j] = table[pairs + (i + j) / 2] * (j % 2 == 0 ? -direction : direction);
      }
      for (int head = 0; head < heads; ++head) {
        float* at = x + head * head_dim + i;
        const F values = M::load_some(at, left);
        M::store_some(at, left,
                      values * V::load(cosines) + V::template swap<1>(values) * V::load(sines));
      }
    }
  }

  static void rope_neox(float* x, int heads, int head_dim, const float* table, int pairs,
                        float direction) {
    for (int head = 0; head < heads; ++head, x += head_dim) {
      for (int i = 0; i < pairs; i += kLanes) {
        const int left = pairs - i;
        const F cos = M::load_some(table + i, left);
        const F sin = M::load_some(table + pairs + i, left) * V::splat(direction);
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
