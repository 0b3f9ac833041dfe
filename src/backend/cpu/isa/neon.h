// The vector layer for NEON with dot products. See scalar_emulation.h for what each operation
// means. A vector is two registers, so the kernels see eight lanes and sixteen registers, as on
// AVX2.
#pragma once

#include <cstdint>
#include <cstring>

#include <arm_neon.h>

#include "backend/cpu/kernels/vector_math.h"
#include "base/dtype.h"

namespace kbit::cpu {
// Each object that includes this has its own compiler flags, and so needs its own copy.
namespace {  // NOLINT

struct NeonFloats {
  float32x4_t low;
  float32x4_t high;

  friend NeonFloats operator+(NeonFloats a, NeonFloats b) {
    return {a.low + b.low, a.high + b.high};
  }
  friend NeonFloats operator-(NeonFloats a, NeonFloats b) {
    return {a.low - b.low, a.high - b.high};
  }
  friend NeonFloats operator*(NeonFloats a, NeonFloats b) {
    return {a.low * b.low, a.high * b.high};
  }
  friend NeonFloats operator/(NeonFloats a, NeonFloats b) {
    return {a.low / b.low, a.high / b.high};
  }
};

struct NeonInts {
  int32x4_t low;
  int32x4_t high;
};

struct NeonDot {
  static constexpr int kLanes = 8;
  static constexpr bool kInt16Sums = false;
  static constexpr int kZeroPoint = 0;
  static constexpr int kTileTokens = 4;
  static constexpr bool kDotsEights = true;
  using F = NeonFloats;
  using I = NeonInts;

  static int8x16_t bytes(int32x4_t x) { return vreinterpretq_s8_s32(x); }
  static uint8x16_t indices(int32x4_t x) { return vreinterpretq_u8_s32(x); }
  static int8x8_t low_bytes(I x) {
    return vmovn_s16(vcombine_s16(vmovn_s32(x.low), vmovn_s32(x.high)));
  }
  static float16x8_t halves(F x) { return vcvt_high_f16_f32(vcvt_f16_f32(x.low), x.high); }
  static F widened(float16x8_t x) { return {vcvt_f32_f16(vget_low_f16(x)), vcvt_high_f32_f16(x)}; }
  static uint8x16_t load_bytes(const void* p) {
    return vld1q_u8(static_cast<const std::uint8_t*>(p));
  }

  static F splat(float x) { return {vdupq_n_f32(x), vdupq_n_f32(x)}; }
  static F load(const float* p) { return {vld1q_f32(p), vld1q_f32(p + 4)}; }
  static F load(const Float16* p) { return widened(vreinterpretq_f16_u8(load_bytes(p))); }
  static F load(const BFloat16* p) {
    const int16x8_t bits = vreinterpretq_s16_u8(load_bytes(p));
    return as_float({vshll_n_s16(vget_low_s16(bits), 16), vshll_high_n_s16(bits, 16)});
  }
  static F load(const std::int8_t* p) {
    const int16x8_t words = vmovl_s8(vld1_s8(p));
    return to_float({vmovl_s16(vget_low_s16(words)), vmovl_high_s16(words)});
  }
  static void store(float* p, F x) {
    vst1q_f32(p, x.low);
    vst1q_f32(p + 4, x.high);
  }
  static void store(Float16* p, F x) {
    vst1q_u8(reinterpret_cast<std::uint8_t*>(p), vreinterpretq_u8_f16(halves(x)));
  }

  static F fma(F a, F b, F c) {
    return {vfmaq_f32(c.low, a.low, b.low), vfmaq_f32(c.high, a.high, b.high)};
  }
  // NEON's own maximum treats NaN differently from x86's.
  static F max(F a, F b) { return if_greater(a, b, a, b); }
  static F min(F a, F b) { return if_greater(b, a, a, b); }
  static F abs(F x) { return {vabsq_f32(x.low), vabsq_f32(x.high)}; }
  static F sqrt(F x) { return {vsqrtq_f32(x.low), vsqrtq_f32(x.high)}; }
  static I greater(F a, F b) { return {a.low > b.low, a.high > b.high}; }
  static F if_greater(F a, F b, F yes, F no) {
    return {vbslq_f32(vcgtq_f32(a.low, b.low), yes.low, no.low),
            vbslq_f32(vcgtq_f32(a.high, b.high), yes.high, no.high)};
  }
  static unsigned greater_bits(F a, F b) {
    const I bits = bit_and(greater(a, b), {int32x4_t{1, 2, 4, 8}, int32x4_t{16, 32, 64, 128}});
    return vaddvq_s32(bits.low | bits.high);
  }
  template <int Distance>
  static F swap(F x) {
    if constexpr (Distance == 1) return {vrev64q_f32(x.low), vrev64q_f32(x.high)};
    if constexpr (Distance == 2) return {vextq_f32(x.low, x.low, 2), vextq_f32(x.high, x.high, 2)};
    return {x.high, x.low};
  }
  static float first(F x) { return vgetq_lane_f32(x.low, 0); }
  template <int Size>
  static F look_up(const float* table, I index) {
    const auto entries = [&](int32x4_t lanes) {
      const uint8x16_t places = indices((lanes & (Size - 1)) * 0x04040404 + 0x03020100);
      const auto* all = reinterpret_cast<const std::uint8_t*>(table);
      if constexpr (Size == 4) return vqtbl1q_u8(vld1q_u8(all), places);
      if constexpr (Size == 8) return vqtbl2q_u8(vld1q_u8_x2(all), places);
      return vqtbl4q_u8(vld1q_u8_x4(all), places);
    };
    return {vreinterpretq_f32_u8(entries(index.low)), vreinterpretq_f32_u8(entries(index.high))};
  }

  static I splat_int(std::int32_t x) { return {vdupq_n_s32(x), vdupq_n_s32(x)}; }
  static I splat_word(const void* p) {
    std::int32_t word = 0;
    std::memcpy(&word, p, sizeof(word));
    return splat_int(word);
  }
  static I load_ints(const void* p) {
    return {vreinterpretq_s32_u8(load_bytes(p)),
            vreinterpretq_s32_u8(load_bytes(static_cast<const char*>(p) + 16))};
  }
  static void store_ints(void* p, I x) {
    vst1q_s8(static_cast<std::int8_t*>(p), bytes(x.low));
    vst1q_s8(static_cast<std::int8_t*>(p) + 16, bytes(x.high));
  }

  static I add(I a, I b) { return {vaddq_s32(a.low, b.low), vaddq_s32(a.high, b.high)}; }
  static I add_bytes(I a, I b) {
    return {vreinterpretq_s32_s8(vaddq_s8(bytes(a.low), bytes(b.low))),
            vreinterpretq_s32_s8(vaddq_s8(bytes(a.high), bytes(b.high)))};
  }
  static I bit_and(I a, I b) { return {a.low & b.low, a.high & b.high}; }
  static I shift_left(I x, int bits) {
    return {vshlq_s32(x.low, vdupq_n_s32(bits)), vshlq_s32(x.high, vdupq_n_s32(bits))};
  }
  static I shift_right(I x, int bits) { return {x.low >> bits, x.high >> bits}; }
  static I descend(I index, F a, F b) {
    const I minus_one = greater(a, b);
    return {index.low * 2 - minus_one.low, index.high * 2 - minus_one.high};
  }
  /// Out of range it saturates, and NaN gives 0. No kernel's result depends on that.
  static I round(F x) { return {vcvtnq_s32_f32(x.low), vcvtnq_s32_f32(x.high)}; }
  static F to_float(I x) { return {vcvtq_f32_s32(x.low), vcvtq_f32_s32(x.high)}; }
  static F as_float(I x) { return {vreinterpretq_f32_s32(x.low), vreinterpretq_f32_s32(x.high)}; }
  static I as_ints(F x) { return {vreinterpretq_s32_f32(x.low), vreinterpretq_s32_f32(x.high)}; }

  static F through_float16(F x) { return widened(halves(x)); }
  static void store_bytes(std::int8_t* p, I x) { vst1_s8(p, low_bytes(x)); }
  static void store_evens_first(std::int8_t* p, I x) {
    store_bytes(p, {vuzp1q_s32(x.low, x.high), vuzp2q_s32(x.low, x.high)});
  }
  static void store_nibbles(std::uint8_t* p, I x) {
    const int32x4_t pairs = vuzp1q_s32(x.low, x.high) << 4 | vuzp2q_s32(x.low, x.high);
    const std::int32_t word = vget_lane_s32(vreinterpret_s32_s8(low_bytes({pairs, pairs})), 0);
    std::memcpy(p, &word, sizeof(word));
  }
  static I byte_table(const std::uint8_t* p) {
    const int32x4_t table = vreinterpretq_s32_u8(vld1q_u8(p));
    return {table, table};
  }
  static I look_up_bytes(I table, I index) {
    return {vreinterpretq_s32_s8(vqtbl1q_s8(bytes(table.low), indices(index.low))),
            vreinterpretq_s32_s8(vqtbl1q_s8(bytes(table.low), indices(index.high)))};
  }

  static I dot(I sums, I a, I b) {
    return {vdotq_s32(sums.low, bytes(a.low), bytes(b.low)),
            vdotq_s32(sums.high, bytes(a.high), bytes(b.high))};
  }

  /// Replaces IntegerBlock::add_eights. `sdot` takes its four activations from a lane of a
  /// register.
  template <int Eights, int T, class Words, class Input, class Tick>
  KBIT_INLINE static void dot_eights(const Words& words, const Input* x, int first, I (&dots)[T][2],
                                     const Tick& tick) {
    KBIT_UNROLL
    for (int j = first; j < first + Eights; ++j) {
      tick(j);
      KBIT_UNROLL
      for (int v = 0; v < 2; ++v) {
        const I even = words.even(j, v);
        const I odd = words.odd(j, v);
        KBIT_UNROLL
        for (int t = 0; t < T; ++t) {
          const int8x8_t values = vld1_s8(x[t].values + 8 * j);
          I& sums = dots[t][v];
          sums.low = vdotq_lane_s32(sums.low, bytes(even.low), values, 0);
          sums.high = vdotq_lane_s32(sums.high, bytes(even.high), values, 0);
          sums.low = vdotq_lane_s32(sums.low, bytes(odd.low), values, 1);
          sums.high = vdotq_lane_s32(sums.high, bytes(odd.high), values, 1);
        }
      }
    }
  }
};

}  // namespace
}  // namespace kbit::cpu
