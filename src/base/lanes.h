// Portable 8-wide SIMD vectors, for host code outside the back ends that touches every weight. Each
// lane is plain IEEE arithmetic, so results are bit-identical on every CPU.
#pragma once

#include <cstring>

#include "base/os/cpu_features.h"

namespace kbit::lanes {

inline constexpr int kCount = 8;
using Floats = float __attribute__((vector_size(kCount * sizeof(float))));
using Ints = int __attribute__((vector_size(kCount * sizeof(int))));

inline Floats all(float value) {
  return value - Floats{};
}

inline Floats load(const float* values) {
  Floats result;
  std::memcpy(&result, values, sizeof(result));
  return result;
}

inline void store(Floats values, float* target) {
  std::memcpy(target, &values, sizeof(values));
}

/// `min` and `max` return `b` where `a` is NaN.
inline Floats min(Floats a, Floats b) {
  return a < b ? a : b;
}

inline Floats max(Floats a, Floats b) {
  return a > b ? a : b;
}

inline Floats abs(Floats x) {
  return max(x, -x);
}

/// Rounds to the nearest integer. Magnitudes must be below 2²².
inline Floats round(Floats x) {
  constexpr float kNoFraction = 0x1.8p23F;
  return x + kNoFraction - kNoFraction;
}

inline float sum(Floats x) {
  return x[0] + x[4] + (x[2] + x[6]) + (x[1] + x[5] + (x[3] + x[7]));
}

/// Returns `table[index % 8]` in each lane.
inline Floats look_up(Floats table, Ints index) {
#ifdef __clang__
  return __builtin_shufflevector(table, index & 7);
#else
  return __builtin_shuffle(table, index);
#endif
}

/// Returns `table[index % 16]` in each lane.
inline Floats look_up(const float (&table)[16], Ints index) {
  return index << 28 < 0 ? look_up(load(table + 8), index) : look_up(load(table), index);
}

// GCC's `flatten` inlines the whole call tree. Clang's inlines one level, and the calls that are
// left would pass vectors from AVX2 code to SSE code, whose calling convention differs.
#if defined(__x86_64__) && !defined(__clang__)
template <class Body>
[[gnu::target("avx2"), gnu::flatten]] void run_with_avx2(const Body& body) {
  body();
}
#endif

/// Calls `body`, compiled for AVX2 if the CPU has it.
template <class Body>
void run(const Body& body) {
#if defined(__x86_64__) && !defined(__clang__)
  static const bool kHasAvx2 = cpu_features().avx2;
  if (kHasAvx2) return run_with_avx2(body);
#endif
  body();
}

}  // namespace kbit::lanes
