// Helpers for all kernels, on top of a vector layer V (see isa/scalar_emulation.h).
//
// Every function under kernels/ is a template over V, and a real V has internal linkage. The linker
// can therefore never swap in a copy that was compiled for another instruction set. For the same
// reason kernels call nothing inline from elsewhere, the standard library included.
#pragma once

#include <cstdint>
#include <cstring>

#include "backend/cpu/kernels.h"

#ifndef KBIT_INLINE
#define KBIT_INLINE [[gnu::always_inline]] inline
#define KBIT_LAMBDA __attribute__((always_inline))
#define KBIT_UNROLL _Pragma("GCC unroll 16")
#endif

namespace kbit::cpu {

inline constexpr float kInfinity = __builtin_huge_valf();

template <int N>
struct Count {
  static constexpr int kValue = N;
};

/// Calls `visit(Count<count>())`, for a count between 1 and Most.
template <int Most, class Visitor>
KBIT_INLINE void with_count(int count, const Visitor& visit) {
  if constexpr (Most > 1) {
    if (count < Most) return with_count<Most - 1>(count, visit);
  }
  visit(Count<Most>());
}

/// Calls `visit` with `data` as a pointer to its element type.
template <class Visitor>
KBIT_INLINE void with_elements(const std::byte* data, DType dtype, const Visitor& visit) {
  if (dtype == DType::bfloat16) return visit(reinterpret_cast<const BFloat16*>(data));
  if (dtype == DType::float16) return visit(reinterpret_cast<const Float16*>(data));
  visit(reinterpret_cast<const float*>(data));
}

template <class V>
struct Math {
  using F = typename V::F;
  static constexpr int kLanes = V::kLanes;

  template <class T>
  static T lesser(T a, T b) {
    return a < b ? a : b;
  }

  /// Gives every lane the sum of its aligned group of Width lanes.
  template <int Width = kLanes>
  KBIT_INLINE static F sum_across(F x) {
    x = x + V::template swap<Width / 2>(x);
    if constexpr (Width > 2) x = sum_across<Width / 2>(x);
    return x;
  }

  template <int Width = kLanes>
  KBIT_INLINE static F max_across(F x) {
    x = V::max(x, V::template swap<Width / 2>(x));
    if constexpr (Width > 2) x = max_across<Width / 2>(x);
    return x;
  }

  /// Transposes each square of Size lanes, by exchanging the corners of ever smaller ones.
  template <int Size, int Distance = Size / 2>
  KBIT_INLINE static void transpose(F (&square)[Size]) {
    KBIT_UNROLL
    for (int i = 0; i < Size; ++i) {
      if ((i & Distance) != 0) continue;
      const F a = square[i];
      const F b = square[i + Distance];
      square[i] = by_lane<Distance>(a, V::template swap<Distance>(b));
      square[i + Distance] = by_lane<Distance>(V::template swap<Distance>(a), b);
    }
    if constexpr (Distance > 1) transpose<Size, Distance / 2>(square);
  }

  /// Lane i gets the largest value of vector i, or their sum. The vectors are overwritten.
  KBIT_INLINE static F max_of_each(F (&vectors)[kLanes]) {
    return fold_each(vectors, [](const F& a, const F& b) KBIT_LAMBDA { return V::max(a, b); });
  }
  KBIT_INLINE static F sum_of_each(F (&vectors)[kLanes]) {
    return fold_each(vectors, [](const F& a, const F& b) KBIT_LAMBDA { return a + b; });
  }

  /// Each round halves the number of vectors, and the lanes that stem from each.
  template <int Distance = kLanes / 2, class Join>
  KBIT_INLINE static F fold_each(F (&vectors)[kLanes], const Join& join) {
    KBIT_UNROLL
    for (int i = 0; i < Distance; ++i) {
      const F a = vectors[i];
      const F b = vectors[i + Distance];
      vectors[i] =
          join(by_lane<Distance>(a, b), V::template swap<Distance>(by_lane<Distance>(b, a)));
    }
    if constexpr (Distance > 1) fold_each<Distance / 2>(vectors, join);
    return vectors[0];
  }

  /// `upper` in the lanes whose number has that bit, and `lower` in the others.
  template <int Bit>
  KBIT_INLINE static F by_lane(const F& lower, const F& upper) {
    const F has_bit = V::to_float(V::bit_and(V::round(lane_numbers()), V::splat_int(Bit)));
    return V::if_greater(has_bit, V::splat(0), upper, lower);
  }

  /// Loads the `count` values that remain, or a whole vector if there are more.
  KBIT_INLINE static F load_some(const float* p, std::int64_t count, float padding = 0) {
    if (count >= kLanes) [[likely]]
      return V::load(p);
    float lanes[kLanes];
    V::store(lanes, V::splat(padding));
    std::memcpy(lanes, p, count * sizeof(float));
    return V::load(lanes);
  }

  KBIT_INLINE static void store_some(float* p, std::int64_t count, F x) {
    if (count >= kLanes) [[likely]]
      return V::store(p, x);
    float lanes[kLanes];
    V::store(lanes, x);
    std::memcpy(p, lanes, count * sizeof(float));
  }

  /// A non-temporal store, where the CPU has one. The thread pool's atomic operations order it.
  KBIT_INLINE static void store_streaming(void* p, F x) {
    if constexpr (requires { V::store_uncached(p, x); }) {
      if (reinterpret_cast<std::uintptr_t>(p) % sizeof(F) == 0) return V::store_uncached(p, x);
    }
    V::store_ints(p, V::as_ints(x));
  }

  /// Rounds to nearest in `dtype`, ties to even.
  KBIT_INLINE static F round_to(DType dtype, F x) {
    if (dtype == DType::float32) return x;
    if (dtype == DType::float16) return V::through_float16(x);
    const auto bits = V::as_ints(x);
    const auto bias =
        V::add(V::bit_and(V::shift_right(bits, 16), V::splat_int(1)), V::splat_int(0x7FFF));
    return V::as_float(V::bit_and(V::add(bits, bias), V::splat_int(-0x10000)));
  }

  /// The largest magnitude among `count` values in whole vectors, or NaN if one is.
  template <class T>
  KBIT_INLINE static float largest_magnitude(const T* x, std::int64_t count) {
    F top = V::splat(0);
    F total = V::splat(0);
    for (std::int64_t i = 0; i < count; i += kLanes) {
      const F magnitude = V::abs(V::load(x + i));
      top = V::max(top, magnitude);
      total = total + magnitude;
    }
    const float sum = V::first(sum_across(total));
    return __builtin_isnan(sum) ? sum : V::first(max_across(top));
  }

  /// What LLM.int8 multiplies a row by before rounding, or 0 if the scale is zero or not finite.
  static F int8_factor(float scale) {
    return V::splat(scale > 0 && scale < kInfinity ? 1 / scale * 127 : 0);
  }

  /// exp(x) within 2 ulp. It is exactly 0 below -80 and 1 at 0, saturates above 88, and keeps NaN.
  KBIT_INLINE static F exp(F x) {
    const F least = V::splat(-80);
    const F bounded = V::min(V::splat(88), V::max(least, x));
    // Adding this rounds to an integer, and leaves it in the lowest bits as a float's exponent.
    const F offset = V::splat(0x1.8p23F + 127);
    const F power = V::fma(bounded, V::splat(1.44269504F), offset);
    const F n = power - offset;
    // x - n·ln 2, with ln 2 in two parts.
    const F r = V::fma(n, V::splat(1.90465430e-9F), V::fma(n, V::splat(-0.693147182F), bounded));
    F y = V::splat(1.0F / 5040);
    y = V::fma(y, r, V::splat(1.0F / 720));
    y = V::fma(y, r, V::splat(1.0F / 120));
    y = V::fma(y, r, V::splat(1.0F / 24));
    y = V::fma(y, r, V::splat(1.0F / 6));
    y = V::fma(y, r, V::splat(0.5F));
    y = V::fma(y, r, V::splat(1));
    y = V::fma(y, r, V::splat(1));
    const F two_to_n = V::as_float(V::shift_left(V::as_ints(power), 23));
    return V::if_greater(least, x, V::splat(0), y * two_to_n);
  }

  /// The softcap: cap * tanh(x / cap).
  KBIT_INLINE static F apply_softcap(F x, float softcap) {
    const F t = x * V::splat(1 / softcap);
    const F one = V::splat(1);
    const F far = one - V::splat(2) / (exp(t + t) + one);
    // Near zero that difference cancels, and the series is better.
    const F square = t * t;
    F series = V::splat(62.0F / 2835);
    series = V::fma(series, square, V::splat(-17.0F / 315));
    series = V::fma(series, square, V::splat(2.0F / 15));
    series = V::fma(series, square, V::splat(-1.0F / 3));
    series = V::fma(series, square, one);
    return V::if_greater(V::splat(0.0625F), square, x * series, far * V::splat(softcap));
  }

  /// The softcap's derivative where it gives `result`.
  KBIT_INLINE static F softcap_derivative(F result, float softcap) {
    const F ratio = result * V::splat(1 / softcap);
    return V::splat(1) - ratio * ratio;
  }

  KBIT_INLINE static F activate(Activation activation, F x) {
    if (activation == Activation::none) return x;
    if (activation == Activation::relu2) return x * V::max(V::splat(0), x);
    const F u = activation == Activation::gelu
                    ? x * V::fma(x * x, V::splat(kGeluCubic), V::splat(kGeluLinear))
                    : x;
    return (activation == Activation::sigmoid ? V::splat(1) : x) /
           (V::splat(1) + exp(V::splat(0) - u));
  }

  /// 0, 1, 2 and so on.
  KBIT_INLINE static F lane_numbers() {
    static constexpr float kNumbers[]{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return V::load(kNumbers);
  }
};

}  // namespace kbit::cpu
