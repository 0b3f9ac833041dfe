// The vector layer for AVX-512 with VNNI.
#pragma once

#include "backend/cpu/isa/avx512.h"

namespace kbit::cpu {
// Each object that includes this has its own compiler flags, and so needs its own copy.
namespace {  // NOLINT

struct Avx512Vnni : Avx512 {
  static constexpr bool kInt16Sums = false;
  static constexpr int kZeroPoint = 128;

  static I dot(I sums, I u, I s) {
    // With the intrinsic, GCC keeps a second copy of each sum that a loop carries.
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(u), "v"(s));
    return sums;
  }
  static I dot_int16(I sums, I a, I b) {
    asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    return sums;
  }
  static I pack_int16(I a, I b) {
    return _mm512_permutexvar_epi64(_mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7),
                                    _mm512_packs_epi32(a, b));
  }
  static I bias_bytes(I x) { return _mm512_xor_si512(x, _mm512_set1_epi8(-128)); }
};

}  // namespace
}  // namespace kbit::cpu
