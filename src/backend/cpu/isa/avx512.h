// The vector layer for AVX-512 F, BW, DQ and VL. See scalar_emulation.h for what each operation
// means.
#pragma once

#include <cstdint>
#include <cstring>

#include <immintrin.h>

#include "base/dtype.h"

namespace kbit::cpu {
// Each object that includes this has its own compiler flags, and so needs its own copy.
namespace {  // NOLINT

struct Avx512 {
  static constexpr int kLanes = 16;
  static constexpr bool kInt16Sums = true;
  static constexpr int kZeroPoint = 64;
  static constexpr int kTileTokens = 6;
  using F = __m512;
  using I = __m512i;

  static __m256i load_half(const void* p) {
    return _mm256_loadu_si256(static_cast<const __m256i*>(p));
  }

  static F splat(float x) { return _mm512_set1_ps(x); }
  static F splat_four(const float* p) { return _mm512_broadcast_f32x4(_mm_loadu_ps(p)); }
  static F load(const float* p) { return _mm512_loadu_ps(p); }
  static F load(const Float16* p) { return _mm512_cvtph_ps(load_half(p)); }
  static F load(const BFloat16* p) {
    return as_float(shift_left(_mm512_cvtepu16_epi32(load_half(p)), 16));
  }
  static F load(const std::int8_t* p) {
    return to_float(_mm512_cvtepi8_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(p))));
  }
  static void store(float* p, F x) { _mm512_storeu_ps(p, x); }
  static void store_uncached(void* p, F x) { _mm512_stream_ps(static_cast<float*>(p), x); }
  static void store(Float16* p, F x) {
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(p),
                        _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
  }

  static F fma(F a, F b, F c) { return _mm512_fmadd_ps(a, b, c); }
  static F max(F a, F b) { return _mm512_max_ps(a, b); }
  static F min(F a, F b) { return _mm512_min_ps(a, b); }
  static F abs(F x) { return _mm512_abs_ps(x); }
  static F sqrt(F x) { return _mm512_sqrt_ps(x); }
  static __mmask16 greater(F a, F b) { return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ); }
  static F if_greater(F a, F b, F yes, F no) {
    return _mm512_mask_blend_ps(greater(a, b), no, yes);
  }
  static unsigned greater_bits(F a, F b) { return greater(a, b); }
  template <int Distance>
  static F swap(F x) {
    if constexpr (Distance == 1) return _mm512_shuffle_ps(x, x, 0b10'11'00'01);
    if constexpr (Distance == 2) return _mm512_shuffle_ps(x, x, 0b01'00'11'10);
    if constexpr (Distance == 4) return _mm512_shuffle_f32x4(x, x, 0b10'11'00'01);
    return _mm512_shuffle_f32x4(x, x, 0b01'00'11'10);
  }
  static float first(F x) { return _mm_cvtss_f32(_mm512_castps512_ps128(x)); }
  template <int Size>
  static F look_up(const float* table, I index) {
    if constexpr (Size == 4) {
      return _mm512_permutexvar_ps(index, splat_four(table));
    } else if constexpr (Size == 8) {
      return _mm512_permutexvar_ps(index, _mm512_broadcast_f32x8(_mm256_loadu_ps(table)));
    } else {
      return _mm512_permutexvar_ps(index, load(table));
    }
  }

  static I splat_int(std::int32_t x) { return _mm512_set1_epi32(x); }
  static I splat_word(const void* p) {
    std::int32_t word = 0;
    std::memcpy(&word, p, sizeof(word));
    return splat_int(word);
  }
  static I load_ints(const void* p) { return _mm512_loadu_si512(p); }
  static void store_ints(void* p, I x) { _mm512_storeu_si512(p, x); }

  static I add(I a, I b) { return _mm512_add_epi32(a, b); }
  static I add_bytes(I a, I b) { return _mm512_add_epi8(a, b); }
  static I bit_and(I a, I b) { return _mm512_and_si512(a, b); }
  static I shift_left(I x, int bits) { return _mm512_slli_epi32(x, bits); }
  static I shift_right(I x, int bits) { return _mm512_srai_epi32(x, bits); }
  static I descend(I index, F a, F b) {
    const I doubled = add(index, index);
    return _mm512_mask_add_epi32(doubled, greater(a, b), doubled, splat_int(1));
  }
  static I round(F x) { return _mm512_cvtps_epi32(x); }
  static F to_float(I x) { return _mm512_cvtepi32_ps(x); }
  static F as_float(I x) { return _mm512_castsi512_ps(x); }
  static I as_ints(F x) { return _mm512_castps_si512(x); }

  static F through_float16(F x) {
    return _mm512_cvtph_ps(_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
  }
  static void store_bytes(std::int8_t* p, I x) {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(p), _mm512_cvtepi32_epi8(x));
  }
  static void store_evens_first(std::int8_t* p, I x) {
    const __m128i order = _mm_setr_epi8(0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15);
    _mm_storeu_si128(reinterpret_cast<__m128i*>(p),
                     _mm_shuffle_epi8(_mm512_cvtepi32_epi8(x), order));
  }
  /// Stores four vectors at once, for values that fit a byte.
  static void store_evens_first(std::int8_t* p, const I (&x)[4]) {
    const I bytes =
        _mm512_packs_epi16(_mm512_packs_epi32(x[0], x[1]), _mm512_packs_epi32(x[2], x[3]));
    const I in_order = _mm512_permutexvar_epi32(
        _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15), bytes);
    const __m128i order = _mm_setr_epi8(0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15);
    store_ints(p, _mm512_shuffle_epi8(in_order, _mm512_broadcast_i32x4(order)));
  }
  static void store_nibbles(std::uint8_t* p, I x) {
    const __m128i pairs = _mm_maddubs_epi16(_mm512_cvtepi32_epi8(x), _mm_set1_epi16(0x0110));
    _mm_storel_epi64(reinterpret_cast<__m128i*>(p), _mm_packus_epi16(pairs, pairs));
  }
  static I byte_table(const std::uint8_t* p) {
    return _mm512_broadcast_i32x4(_mm_loadu_si128(reinterpret_cast<const __m128i*>(p)));
  }
  static I look_up_bytes(I table, I index) { return _mm512_shuffle_epi8(table, index); }

  static I dot(I sums, I u, I s) {
    sums = _mm512_add_epi16(sums, _mm512_maddubs_epi16(u, s));
    // This keeps the compiler from regrouping a chain of additions, which spills every product.
    asm("" : "+v"(sums));
    return sums;
  }
  static I widen(I sums, I factors) { return _mm512_madd_epi16(sums, factors); }
  static I signed_dot(I sums, I a, I b, I factors) {
    const I signed_b = _mm512_mask_sub_epi8(b, _mm512_movepi8_mask(a), splat_int(0), b);
    sums = add(sums, widen(_mm512_maddubs_epi16(_mm512_abs_epi8(a), signed_b), factors));
    asm("" : "+v"(sums));
    return sums;
  }
};

}  // namespace
}  // namespace kbit::cpu
