// Speed does not matter here, and inlining the emulations' loops would take minutes to compile.
#define KBIT_INLINE
#define KBIT_LAMBDA
#define KBIT_UNROLL

#include "backend/cpu/isa/amx_emulation.h"
#include "backend/cpu/isa/scalar_emulation.h"
#include "backend/cpu/kernels/matmul/bf16_blocks.h"
#include "backend/cpu/kernels/table.h"

namespace kbit::cpu {
namespace {

Kernels without_int16_gemm(Kernels kernels) {
  kernels.int16 = {};
  return kernels;
}

}  // namespace

const Kernels& avx2_emulated_kernels() {
  return kKernels<ScalarEmulation<8, true, 6>>;
}
const Kernels& avx_vnni_emulated_kernels() {
  return with_dots_of<ScalarEmulation<8, false, 6>, avx2_emulated_kernels>();
}
const Kernels& neon_emulated_kernels() {
  static const Kernels kOwn = without_int16_gemm(avx_vnni_emulated_kernels());
  return kOwn;
}
const Kernels& avx512_emulated_kernels() {
  static const Kernels kOwn = without_int16_gemm(kKernels<ScalarEmulation<16, true, 6>>);
  return kOwn;
}
const Kernels& avx512_vnni_emulated_kernels() {
  return with_dots_of<ScalarEmulation<16, false, 6>, avx512_emulated_kernels>();
}

void add_avx512_bf16_emulated(Kernels& kernels) {
  kernels.matmul_bf16 = matmul_bf16<ScalarEmulation<16, false, 6>>;
}

void add_amx_emulated(Kernels& kernels) {
  add_avx512_bf16_emulated(kernels);
  use_amx<AmxEmulation, avx512_vnni_emulated_kernels>(kernels);
}

}  // namespace kbit::cpu
