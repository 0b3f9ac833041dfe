// RMSNorm (Zhang and Sennrich, 2019) and LayerNorm (Ba et al., 2016), on one row of floats. With
// μ = 0 for RMSNorm and mean(x) for LayerNorm, c = x - μ, and σ² = mean(c²) + ε:
//
//   forward    y = weight · c / σ + bias
//   backward   dx = (g - mean(g) - c · mean(c · g) / σ²) / σ,   g = weight · dy
//
// RMSNorm has no bias and no mean(g) term. QK-norm is the same kernel on each head.
#pragma once

#include "backend/cpu/kernels/vector_math.h"

namespace kbit::cpu {

template <class V>
struct NormKernels {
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
      const F centered = M::load_some(x + i, left) - V::splat(moments.mean);
      F value =
          centered * V::splat(moments.inverse_deviation) * M::load_some(norm.weight + i, left);
      if (norm.bias != nullptr) value = value + M::load_some(norm.bias + i, left);
      M::store_some(y + i, left, value);
    }
  }

  static void normalize_backward(const float* x, const RowNorm& row_norm, const float* dy,
                                 float* dx) {
    const RowNorm norm = row_norm;
    const std::int64_t count = norm.count;
    const auto mean_of = [&](const auto& term) KBIT_LAMBDA {
      F sum = V::splat(0);
      for (std::int64_t i = 0; i < count; i += kLanes) sum = sum + term(i);
      return V::first(M::sum_across(sum)) / static_cast<float>(count);
    };
    const auto weighted = [&](std::int64_t i) KBIT_LAMBDA {
      return M::load_some(dy + i, count - i) * M::load_some(norm.weight + i, count - i);
    };
    const bool is_layer_norm = norm.bias != nullptr;
    const float mean =
        is_layer_norm ? mean_of([&](std::int64_t i) { return M::load_some(x + i, count - i); }) : 0;
    const float mean_gradient = is_layer_norm ? mean_of(weighted) : 0;
    const auto centered = [&](std::int64_t i) KBIT_LAMBDA {
      return M::load_some(x + i, count - i, mean) - V::splat(mean);
    };
    const float variance =
        mean_of([&](std::int64_t i) { return centered(i) * centered(i); }) + norm.epsilon;
    const float along =
        mean_of([&](std::int64_t i) { return centered(i) * weighted(i); }) / variance;
    const F inverse = V::splat(1 / __builtin_sqrtf(variance));
    for (std::int64_t i = 0; i < count; i += kLanes) {
      M::store_some(
          dx + i, count - i,
          (weighted(i) - V::splat(mean_gradient) - centered(i) * V::splat(along)) * inverse);
    }
  }
};

}  // namespace kbit::cpu
