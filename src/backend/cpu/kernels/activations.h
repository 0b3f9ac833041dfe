// Turning one token's values into the input of a product.
#pragma once

#include "backend/cpu/kernels/vector_math.h"

namespace kbit::cpu {

/// Integer weights are unsigned, with this as their zero. With narrow sums it is small enough that
/// a pair of products cannot saturate: 2 · 128 · 127 < 2¹⁵.
template <class V>
inline constexpr int kTableZero = V::kNarrowSums ? 64 : 128;

template <class V>
struct Prepare {
  using F = typename V::F;
  using I = typename V::I;
  using M = Math<V>;
  static constexpr int kLanes = V::kLanes;
  static constexpr int kHalf = kBlock / 2;
  /// Keeps the reciprocal of a scale finite.
  static constexpr float kLeastStep = 1e-37F;

  static void prepare(float* x, std::int64_t count, const Activations& input, std::int64_t token) {
    const std::int64_t width = input.tile_tokens;
    const std::int64_t entry = token / width * input.blocks * width + token % width;
    if (input.tokens == nullptr) {
      auto* out = reinterpret_cast<float*>(input.data) + entry * kBlock;
      for (std::int64_t b = 0; b < input.blocks; ++b) {
        std::memcpy(out + b * width * kBlock, x + b * kBlock, kBlock * sizeof(float));
      }
      return;
    }
    QuantizedBlock* out = reinterpret_cast<QuantizedBlock*>(input.data) + entry;
    QuantizedToken& info = input.tokens[token];
    const float magnitude = take_outliers(x, count, info);
    if constexpr (V::kNarrowSums) {
      info.scale = quantize_narrow(x, input.blocks, out, width);
    } else {
      info.scale = 1;
      for (std::int64_t b = 0; b < input.blocks; ++b) quantize_wide(x + b * kBlock, out[b * width]);
    }
    // Rounding must not hide a value that is not finite.
    if (!(magnitude < kInfinity)) info.scale = __builtin_nanf("");
  }

  /// Moves the outliers from `x` to the token's list. Returns the sum of all magnitudes.
  static float take_outliers(float* x, std::int64_t count, QuantizedToken& token) {
    F sums[2] = {V::splat(0), V::splat(0)};
    for (std::int64_t i = 0; i < count; i += 2 * kLanes) {
      for (int v = 0; v < 2; ++v) sums[v] = sums[v] + V::abs(V::load(x + i + v * kLanes));
    }
    const float total = V::first(M::sum_across(sums[0] + sums[1]));
    const F limit = V::splat(total / static_cast<float>(count) * kOutlierRatio + kLeastStep);
    int found = 0;
    for (std::int64_t first = 0; first < count; first += kBlock) {
      std::uint64_t bits = 0;
      KBIT_UNROLL
      for (int i = 0; i < kBlock; i += kLanes) {
        bits |= std::uint64_t{V::greater_bits(V::abs(V::load(x + first + i)), limit)} << i;
      }
      for (; bits != 0; bits &= bits - 1) {
        const auto column = static_cast<std::int32_t>(first + __builtin_ctzll(bits));
        token.outliers[found++] = {column, x[column]};
        x[column] = 0;
      }
    }
    token.outlier_count = found;
    return total;
  }

  /// One float scale for the block.
  KBIT_INLINE static void quantize_wide(const float* x, QuantizedBlock& out) {
    F top = V::splat(127 * kLeastStep);
    for (int i = 0; i < kBlock; i += kLanes) top = V::max(top, V::abs(V::load(x + i)));
    const F step = M::max_across(top) / V::splat(127);
    const float scale = V::first(step);
    const F inverse = V::splat(1) / step;
    F total = V::splat(0);
    for (int half = 0; half < 2; ++half) {
      total = round_half(x + half * kHalf, inverse, out.values + half * kHalf);
      const I start = V::round(M::sum_across(total) * V::splat(-kTableZero<V>));
      std::int32_t lanes[kLanes];
      V::store_ints(lanes, start);
      out.start[half] = lanes[0];
      std::memcpy(&out.scale[half], &scale, sizeof(scale));
    }
  }

  // A 16-bit sum collects 16 products: those of the first or the last four of every eight values in
  // half a block. Each such group gets its own step, chosen so that its magnitudes add up to less
  // than 512. The true sum then fits (64 · 511 < 2¹⁵), however often it wraps on the way. A step is
  // an integer multiple of the token's scale, so the instruction that widens the sum applies it.

  /// The least step of the two groups in half a block, each in its own four lanes.
  KBIT_INLINE static F group_steps(const float* x) {
    static_assert(kLanes == 8);
    F top = V::abs(V::load(x));
    F sum = top;
    for (int i = kLanes; i < kHalf; i += kLanes) {
      top = V::max(top, V::abs(V::load(x + i)));
      sum = sum + V::abs(V::load(x + i));
    }
    // Rounding can add a half to each of the 16.
    return V::max(M::template max_across<4>(top) * V::splat(1.0F / 127),
                  M::template sum_across<4>(sum) * V::splat(1.0F / (511 - 8)));
  }

  /// Returns the token's scale.
  static float quantize_narrow(const float* x, std::int64_t blocks, QuantizedBlock* out,
                               std::int64_t stride) {
    // Four groups of int8 weights must fit 32 bits: 4 · 127 · 511 · 8001 < 2³¹.
    constexpr float kMostMultiple = 8000;
    F top = V::splat(kLeastStep * kMostMultiple);
    for (std::int64_t i = 0; i < blocks * kBlock; i += kHalf) top = V::max(top, group_steps(x + i));
    const F scale = M::max_across(top) / V::splat(kMostMultiple);
    const F per_scale = V::splat(1) / scale;

    const auto as_pair = [](const I& groups) {
      std::uint32_t lanes[kLanes];
      V::store_ints(lanes, groups);
      return static_cast<std::int32_t>((lanes[0] & 0xFFFF) | lanes[4] << 16);
    };
    for (std::int64_t b = 0; b < blocks; ++b, out += stride) {
      for (int half = 0; half < 2; ++half, x += kHalf) {
        const I multiple = V::round(V::fma(group_steps(x), per_scale, V::splat(0.51F)));
        const F total =
            round_half(x, per_scale / V::to_float(multiple), out->values + half * kHalf);
        out->start[half] =
            as_pair(V::round(M::template sum_across<4>(total) * V::splat(-kTableZero<V>)));
        out->scale[half] = as_pair(multiple);
      }
    }
    return V::first(scale);
  }

  /// Stores half a block of `x * inverse` as bytes, and returns their sums lane by lane.
  KBIT_INLINE static F round_half(const float* x, F inverse, std::int8_t* out) {
    I total = V::splat_int(0);
    for (int i = 0; i < kHalf; i += kLanes) {
      const I rounded = V::round(V::load(x + i) * inverse);
      V::store_evens_first(out + i, rounded);
      total = V::add(total, rounded);
    }
    return V::to_float(total);
  }
};

}  // namespace kbit::cpu
