#include "backend/cpu/isa/avx512_vnni.h"
#include "backend/cpu/kernels/matmul/bf16_blocks.h"

namespace kbit::cpu {
namespace {

struct Avx512Bf16 : Avx512Vnni {
  static F dot_bf16(F sums, I a, I b) {
    return _mm512_dpbf16_ps(sums, reinterpret_cast<__m512bh>(a), reinterpret_cast<__m512bh>(b));
  }
};

}  // namespace

void add_avx512_bf16(Kernels& kernels) {
  kernels.matmul_bf16 = matmul_bf16<Avx512Bf16>;
}

}  // namespace kbit::cpu
