// The parts of a softmax over a row of floats, for sampling, MoE routing and cross-entropy, and the
// softmax of attention's backward pass, which for each query computes:
//
//   p = softmax(softcap(scale · q·k) + ALiBi + mask)       the denominator includes a sink
//   d(q·k) = scale · softcap′ · p ∘ (dp - Σ p ∘ dp)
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

  static std::int64_t find_at_least(const float* x, std::int64_t from, std::int64_t count,
                                    float least) {
    for (std::int64_t i = from; i < count; i += kLanes) {
      const unsigned below = V::greater_bits(V::splat(least), M::load_some(x + i, count - i));
      const int lane = __builtin_ctz(~below);
      if (lane < kLanes) return M::lesser(i + lane, count);
    }
    return count;
  }

  /// Each pass takes all rows, so that their dependency chains overlap.
  static void softmax_backward(const ScoreRows& rows) {
    const ScoreRows all = rows;
    const F zero = V::splat(0);
    const F scale = V::splat(all.scale);
    const auto score = [&](int row, int j) KBIT_LAMBDA {
      F value = V::load(all.scores + row * all.step + j) * scale;
      if (all.softcap != 0) value = M::apply_softcap(value, all.softcap);
      const int distance = j - all.position - row;
      if (all.slope == 0 && distance + kLanes <= 1 && j >= all.begin + row) return value;
      const F offset = M::lane_numbers() + V::splat(static_cast<float>(distance));
      value = V::fma(offset, V::splat(all.slope), value);
      value = V::if_greater(offset, zero, V::splat(-kInfinity), value);
      return V::if_greater(V::splat(static_cast<float>(all.begin - all.position)), offset,
                           V::splat(-kInfinity), value);
    };
    // With a softcap, q · k stays in place until the last pass, which needs it for the derivative.
    const bool overwrites = all.softcap == 0;
    F tops[kMaxScoreRows];
    for (int row = 0; row < all.rows; ++row) {
      F top = V::splat(all.sink);
      for (int j = 0; j < all.count; j += kLanes) {
        const F value = score(row, j);
        if (overwrites) V::store(all.scores + row * all.step + j, value);
        top = V::max(top, value);
      }
      tops[row] = M::max_across(top);
    }
    F inverses[kMaxScoreRows];
    F means[kMaxScoreRows];
    for (int row = 0; row < all.rows; ++row) {
      float* scores = all.scores + row * all.step;
      F total = zero;
      F weighted = zero;
      for (int j = 0; j < all.count; j += kLanes) {
        const F probability =
            M::exp((overwrites ? V::load(scores + j) : score(row, j)) - tops[row]);
        if (overwrites) V::store(scores + j, probability);
        total = total + probability;
        weighted = V::fma(probability, V::load(all.gradients + row * all.step + j), weighted);
      }
      inverses[row] = V::splat(1) / (M::sum_across(total) + M::exp(V::splat(all.sink) - tops[row]));
      means[row] = M::sum_across(weighted) * inverses[row];
    }
    for (int row = 0; row < all.rows; ++row) {
      float* scores = all.scores + row * all.step;
      float* gradients = all.gradients + row * all.step;
      for (int j = 0; j < all.count; j += kLanes) {
        const F stored = V::load(scores + j);
        F probability = (overwrites ? stored : M::exp(score(row, j) - tops[row])) * inverses[row];
        probability = V::if_greater(V::splat(kMinProbability), probability, zero, probability);
        F gradient = probability * (V::load(gradients + j) - means[row]) * scale;
        if (all.softcap != 0)
          gradient = gradient * M::softcap_derivative(M::apply_softcap(stored * scale, all.softcap),
                                                      all.softcap);
        V::store(scores + j, probability);
        V::store(gradients + j, gradient);
      }
    }
  }
};

}  // namespace kbit::cpu
