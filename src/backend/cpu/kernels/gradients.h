// The backward steps of the kernels that pass once over a row, and what they keep.
#pragma once

#include "backend/cpu/kernels/vector_math.h"

namespace kbit::cpu {

template <class V>
struct Gradients {
  using F = typename V::F;
  using M = Math<V>;
  static constexpr int kLanes = V::kLanes;

  /// Two vectors of bfloat16 are stored in the high and low halves of one vector's lanes.
  static void compress(const float* x, std::int64_t count, DType dtype, std::byte* out) {
    if (dtype == DType::float16) {
      for (std::int64_t i = 0; i < count; i += 2 * kLanes) {
        Float16 halves[2 * kLanes];
        for (int j = 0; j < 2 * kLanes; j += kLanes)
          V::store(halves + j,
                   V::min(V::splat(65504), V::max(V::splat(-65504), V::load(x + i + j))));
        M::store_streaming(out + 2 * i, V::as_float(V::load_ints(halves)));
      }
      return;
    }
    for (std::int64_t i = 0; i < count; i += 2 * kLanes) {
      const auto high = V::as_ints(M::round_to(DType::bfloat16, V::load(x + i)));
      const auto low = V::as_ints(M::round_to(DType::bfloat16, V::load(x + i + kLanes)));
      const auto pairs = V::add(high, V::bit_and(V::shift_right(low, 16), V::splat_int(0xFFFF)));
      M::store_streaming(out + 2 * i, V::as_float(pairs));
    }
  }

  static void expand(const std::byte* compressed, std::int64_t count, DType dtype, float* out) {
    if (dtype == DType::float16) {
      for (std::int64_t i = 0; i < count; i += kLanes)
        V::store(out + i, V::load(reinterpret_cast<const Float16*>(compressed) + i));
      return;
    }
    for (std::int64_t i = 0; i < count; i += 2 * kLanes) {
      const auto pairs = V::load_ints(compressed + 2 * i);
      V::store(out + i, V::as_float(V::bit_and(pairs, V::splat_int(-0x10000))));
      V::store(out + i + kLanes, V::as_float(V::shift_left(pairs, 16)));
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
    const auto centred = [&](std::int64_t i) KBIT_LAMBDA {
      return M::load_some(x + i, count - i, mean) - V::splat(mean);
    };
    const float variance =
        mean_of([&](std::int64_t i) { return centred(i) * centred(i); }) + norm.epsilon;
    const float along =
        mean_of([&](std::int64_t i) { return centred(i) * weighted(i); }) / variance;
    const F inverse = V::splat(1 / __builtin_sqrtf(variance));
    for (std::int64_t i = 0; i < count; i += kLanes) {
      M::store_some(
          dx + i, count - i,
          (weighted(i) - V::splat(mean_gradient) - centred(i) * V::splat(along)) * inverse);
    }
  }

  static void epilogue_backward(const Epilogue& epilogue, float* dy, float* d_up) {
    const Epilogue e = epilogue;
    const F one = V::splat(1);
    for (std::int64_t i = 0; i < e.count; i += kLanes) {
      const std::int64_t left = e.count - i;
      const F x = M::load_some(e.y.values + i, left);
      const F up = e.up.values != nullptr ? M::load_some(e.up.values + i, left) : one;
      F gate = x;
      F slope = one;
      if (e.activation != Activation::none) {
        const bool is_silu = e.activation == Activation::silu;
        const F u = is_silu ? x : x * V::fma(x * x, V::splat(kGeluCubic), V::splat(kGeluLinear));
        const F du = is_silu ? one : V::fma(x * x, V::splat(3 * kGeluCubic), V::splat(kGeluLinear));
        const F sigmoid = one / (one + M::exp(V::splat(0) - u));
        gate = x * sigmoid;
        slope = V::fma(gate * (one - sigmoid), du, sigmoid);
      }
      F d = M::load_some(e.out + i, left);
      if (e.softcap != 0)
        d = d * softcap_derivative(M::apply_softcap(gate * up, e.softcap), e.softcap);
      M::store_some(dy + i, left, d * up * slope);
      if (e.up.values != nullptr) M::store_some(d_up + i, left, d * gate);
    }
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
      F top = V::splat(-kInfinity);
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
      inverses[row] = V::splat(1) / M::sum_across(total);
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
          gradient = gradient *
                     softcap_derivative(M::apply_softcap(stored * scale, all.softcap), all.softcap);
        V::store(scores + j, probability);
        V::store(gradients + j, gradient);
      }
    }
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

 private:
  /// The softcap's derivative at the point where its result is `capped`.
  KBIT_INLINE static F softcap_derivative(F apply_softcap, float softcap) {
    const F probability = apply_softcap * V::splat(1 / softcap);
    return V::splat(1) - probability * probability;
  }
};

}  // namespace kbit::cpu
