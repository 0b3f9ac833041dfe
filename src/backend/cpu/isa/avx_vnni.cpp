#include "backend/cpu/isa/avx2.h"
#include "backend/cpu/kernels/table.h"

namespace kbit::cpu {
namespace {

struct AvxVnni : Avx2 {
  static constexpr bool kInt16Sums = false;
  static constexpr int kZeroPoint = 128;

  static I dot(I sums, I u, I s) {
    // With the intrinsic, GCC keeps a second copy of each sum that a loop carries.
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(u), "x"(s));
    return sums;
  }
  static I dot_int16(I sums, I a, I b) {
    asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b));
    return sums;
  }
  static I bias_bytes(I x) { return _mm256_xor_si256(x, _mm256_set1_epi8(-128)); }
};

}  // namespace

const Kernels& avx_vnni_kernels() {
  return with_dots_of<AvxVnni, avx2_kernels>();
}

}  // namespace kbit::cpu
