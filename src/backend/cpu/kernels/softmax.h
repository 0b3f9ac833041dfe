// The parts of a softmax over a row of floats, for sampling, MoE routing and cross-entropy.
#pragma once

#include "backend/cpu/kernels/vector_math.h"

namespace kbit::cpu {

template <class V>
struct Softmax {
  using F = typename V::F;
  using M = Math<V>;
  static constexpr int kLanes = V::kLanes;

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

  static float exponentiate(float* x, std::int64_t count, float top) {
    // Summing in runs keeps the many tiny terms of a vocabulary from being rounded away.
    constexpr std::int64_t kRun = 512;
    double total = 0;
    for (std::int64_t first = 0; first < count; first += kRun) {
      F sum = V::splat(0);
      for (std::int64_t i = first; i < M::lesser(count, first + kRun); i += kLanes) {
        // The bound keeps later products from being subnormal.
        const F term = M::exp(
            V::max(V::splat(-45), M::load_some(x + i, count - i, -kInfinity) - V::splat(top)));
        M::store_some(x + i, count - i, term);
        sum = sum + term;
      }
      total += V::first(M::sum_across(sum));
    }
    return static_cast<float>(total);
  }

  static LogitSums logit_sums(const float* x, std::int64_t count, float top) {
    constexpr std::int64_t kRun = 512;
    double weighted = 0;
    double plain = 0;
    for (std::int64_t first = 0; first < count; first += kRun) {
      F weighted_run = V::splat(0);
      F plain_run = V::splat(0);
      for (std::int64_t i = first; i < M::lesser(count, first + kRun); i += kLanes) {
        // The bound keeps the padding from giving 0 times infinity.
        const F gap =
            V::max(V::splat(-45), M::load_some(x + i, count - i, -kInfinity) - V::splat(top));
        weighted_run = weighted_run + M::exp(gap) * gap;
        plain_run = plain_run + M::load_some(x + i, count - i);
      }
      weighted += V::first(M::sum_across(weighted_run));
      plain += V::first(M::sum_across(plain_run));
    }
    return {static_cast<float>(weighted), static_cast<float>(plain)};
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
