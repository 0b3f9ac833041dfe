// The vector layer for AVX2 with FMA and F16C. See scalar_emulation.h for what each operation
// means.
#pragma once

#include <cstdint>
#include <cstring>

#include <immintrin.h>

#include "base/dtype.h"

namespace kbit::cpu {
// Each object that includes this has its own compiler flags, and so needs its own copy.
namespace {  // NOLINT

struct Avx2 {
  static constexpr int kLanes = 8;
  static constexpr bool kInt16Sums = true;
  static constexpr int kZeroPoint = 64;
  static constexpr int kTileTokens = 6;
  using F = __m256;
  using I = __m256i;

  static __m128i load_half(const void* p) {
    return _mm_loadu_si128(static_cast<const __m128i*>(p));
  }

  static F splat(float x) { return _mm256_set1_ps(x); }
  static F load(const float* p) { return _mm256_loadu_ps(p); }
  static F load(const Float16* p) { return _mm256_cvtph_ps(load_half(p)); }
  static F load(const BFloat16* p) {
    return as_float(shift_left(_mm256_cvtepu16_epi32(load_half(p)), 16));
  }
  static F load(const std::int8_t* p) {
    return to_float(_mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(p))));
  }
  static void store(float* p, F x) { _mm256_storeu_ps(p, x); }
  static void store_uncached(void* p, F x) { _mm256_stream_ps(static_cast<float*>(p), x); }
  static void store(Float16* p, F x) {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(p), _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
  }

  static F fma(F a, F b, F c) { return _mm256_fmadd_ps(a, b, c); }
  static F max(F a, F b) { return _mm256_max_ps(a, b); }
  static F min(F a, F b) { return _mm256_min_ps(a, b); }
  static F abs(F x) { return _mm256_andnot_ps(splat(-0.0F), x); }
  static F sqrt(F x) { return _mm256_sqrt_ps(x); }
  static F greater(F a, F b) { return _mm256_cmp_ps(a, b, _CMP_GT_OQ); }
  static F if_greater(F a, F b, F yes, F no) { return _mm256_blendv_ps(no, yes, greater(a, b)); }
  static unsigned greater_bits(F a, F b) { return _mm256_movemask_ps(greater(a, b)); }
  template <int Distance>
  static F swap(F x) {
    if constexpr (Distance == 1) return _mm256_permute_ps(x, 0b10'11'00'01);
    if constexpr (Distance == 2) return _mm256_permute_ps(x, 0b01'00'11'10);
    return _mm256_permute2f128_ps(x, x, 1);
  }
  static float first(F x) { return _mm256_cvtss_f32(x); }
  template <int Size>
  static F look_up(const float* table, I index) {
    if constexpr (Size == 4) {
      const __m128 entries = _mm_loadu_ps(table);
      return _mm256_permutevar_ps(_mm256_set_m128(entries, entries), index);
    } else if constexpr (Size == 8) {
      return _mm256_permutevar8x32_ps(load(table), index);
    } else {
      return _mm256_blendv_ps(look_up<8>(table, index), look_up<8>(table + 8, index),
                              as_float(shift_left(index, 28)));
    }
  }

  static I splat_int(std::int32_t x) { return _mm256_set1_epi32(x); }
  // As a float, the broadcast needs only a load port.
  static I splat_word(const void* p) {
    return _mm256_castps_si256(_mm256_broadcast_ss(static_cast<const float*>(p)));
  }
  static I load_ints(const void* p) { return _mm256_loadu_si256(static_cast<const I*>(p)); }
  static void store_ints(void* p, I x) { _mm256_storeu_si256(static_cast<I*>(p), x); }

  static I add(I a, I b) { return _mm256_add_epi32(a, b); }
  static I add_bytes(I a, I b) { return _mm256_add_epi8(a, b); }
  static I bit_and(I a, I b) { return _mm256_and_si256(a, b); }
  static I shift_left(I x, int bits) { return _mm256_slli_epi32(x, bits); }
  static I shift_right(I x, int bits) { return _mm256_srai_epi32(x, bits); }
  static I descend(I index, F a, F b) {
    return _mm256_sub_epi32(add(index, index), _mm256_castps_si256(greater(a, b)));
  }
  static I round(F x) { return _mm256_cvtps_epi32(x); }
  static F to_float(I x) { return _mm256_cvtepi32_ps(x); }
  static F as_float(I x) { return _mm256_castsi256_ps(x); }
  static I as_ints(F x) { return _mm256_castps_si256(x); }

  static F through_float16(F x) {
    return _mm256_cvtph_ps(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
  }
  static __m128i to_words(I x) {
    return _mm_packs_epi32(_mm256_castsi256_si128(x), _mm256_extracti128_si256(x, 1));
  }
  static void store_bytes(std::int8_t* p, I x) {
    const __m128i order = _mm_setr_epi8(0, 2, 4, 6, 8, 10, 12, 14, 0, 0, 0, 0, 0, 0, 0, 0);
    _mm_storel_epi64(reinterpret_cast<__m128i*>(p), _mm_shuffle_epi8(to_words(x), order));
  }
  static void store_evens_first(std::int8_t* p, I x) {
    const __m128i order = _mm_setr_epi8(0, 4, 8, 12, 2, 6, 10, 14, 0, 0, 0, 0, 0, 0, 0, 0);
    _mm_storel_epi64(reinterpret_cast<__m128i*>(p), _mm_shuffle_epi8(to_words(x), order));
  }
  /// Stores four vectors at once, for values that fit a byte.
  static void store_evens_first(std::int8_t* p, const I (&x)[4]) {
    const I bytes =
        _mm256_packs_epi16(_mm256_packs_epi32(x[0], x[1]), _mm256_packs_epi32(x[2], x[3]));
    const I in_order =
        _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
    const __m128i order = _mm_setr_epi8(0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15);
    store_ints(p, _mm256_shuffle_epi8(in_order, _mm256_broadcastsi128_si256(order)));
  }
  static void store_nibbles(std::uint8_t* p, I x) {
    const __m128i pairs = _mm_madd_epi16(to_words(x), _mm_set1_epi32(0x0001'0010));
    const int word = _mm_cvtsi128_si32(_mm_shuffle_epi8(pairs, _mm_set1_epi32(0x0C080400)));
    std::memcpy(p, &word, sizeof(word));
  }
  static I byte_table(const std::uint8_t* p) { return _mm256_broadcastsi128_si256(load_half(p)); }
  static I look_up_bytes(I table, I index) { return _mm256_shuffle_epi8(table, index); }

  static I dot(I sums, I u, I s) {
    sums = _mm256_add_epi16(sums, _mm256_maddubs_epi16(u, s));
    // This keeps the compiler from regrouping a chain of additions, which spills every product.
    asm("" : "+x"(sums));
    return sums;
  }
  static I widen(I sums, I factors) { return _mm256_madd_epi16(sums, factors); }
  static I dot_int16(I sums, I a, I b) {
    // With the intrinsic, GCC keeps a second copy of each sum that a loop carries.
    asm("vpaddd %1, %0, %0" : "+x"(sums) : "x"(widen(a, b)));
    return sums;
  }
  static I pack_int16(I a, I b) {
    return _mm256_permute4x64_epi64(_mm256_packs_epi32(a, b), 0b11'01'10'00);
  }
  static I signed_dot(I sums, I a, I b, I factors) {
    // This forces one load rather than two: a load that waits for memory holds a scarce slot.
    asm("" : "+x"(a));
    const I pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(a), _mm256_sign_epi8(b, a));
    sums = add(sums, widen(pairs, factors));
    asm("" : "+x"(sums));
    return sums;
  }
};

}  // namespace
}  // namespace kbit::cpu
