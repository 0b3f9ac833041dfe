// Loops that measure the roofline: peak memory bandwidth and peak int8 throughput.
#pragma once

#include "backend/cpu/kernels/vector_math.h"

namespace kbit::cpu {

template <class V>
struct Roofline {
  using F = typename V::F;
  using I = typename V::I;
  using M = Math<V>;
  static constexpr int kLanes = V::kLanes;

  static float stream(const float* x, std::int64_t count) {
    constexpr int kStreams = 4;
    constexpr int kLineFloats = 16;
    const std::int64_t length = count / kStreams;
    F sums[kStreams];
    for (F& sum : sums) sum = V::splat(0);
    for (std::int64_t i = 0; i < length; i += kLineFloats) {
      KBIT_UNROLL
      for (int s = 0; s < kStreams; ++s) {
        const float* line = x + s * length + i;
        __builtin_prefetch(line + 256);
        for (int j = 0; j < kLineFloats; j += kLanes) sums[s] = sums[s] + V::load(line + j);
      }
    }
    return V::first(M::sum_across(sums[0] + sums[1] + sums[2] + sums[3]));
  }

  static std::int64_t peak_dots(std::int64_t rounds) {
    constexpr int kChains = 12;
    I sums[kChains];
    KBIT_UNROLL
    for (int i = 0; i < kChains; ++i) sums[i] = V::splat_int(i);
    const I factor = V::splat_int(static_cast<std::int32_t>(rounds));
    for (std::int64_t round = 0; round < rounds; ++round) {
      KBIT_UNROLL
      for (I& sum : sums) sum = V::dot(sum, sum, factor);
    }
    KBIT_UNROLL
    for (int i = 1; i < kChains; ++i) sums[0] = V::add(sums[0], sums[i]);
    [[maybe_unused]] const volatile float kept = V::first(V::as_float(sums[0]));
    return rounds * kChains * kLanes * 4;
  }
};

}  // namespace kbit::cpu
