// Speed does not matter here, and inlining the twins' loops would take minutes to compile.
#define KBIT_INLINE
#define KBIT_LAMBDA
#define KBIT_UNROLL

#include "backend/cpu/isa/twin.h"
#include "backend/cpu/isa/twin_matrix_unit.h"
#include "backend/cpu/kernels/pair_blocks.h"
#include "backend/cpu/kernels/table.h"

namespace kbit::cpu {
namespace {

Kernels without_shorts(Kernels kernels) {
  kernels.shorts = {};
  return kernels;
}

}  // namespace

const Kernels& avx2_twin_kernels() {
  return kKernels<Twin<8, true, 6>>;
}
const Kernels& avx_vnni_twin_kernels() {
  return with_dots_of<Twin<8, false, 6>, avx2_twin_kernels>();
}
const Kernels& neon_twin_kernels() {
  static const Kernels kOwn = without_shorts(avx_vnni_twin_kernels());
  return kOwn;
}
const Kernels& avx512_twin_kernels() {
  static const Kernels kOwn = without_shorts(kKernels<Twin<16, true, 6>>);
  return kOwn;
}
const Kernels& avx512_vnni_twin_kernels() {
  return with_dots_of<Twin<16, false, 6>, avx512_twin_kernels>();
}

void add_avx512_bf16_twin(Kernels& kernels) {
  kernels.multiply_pairs = multiply_pairs<Twin<16, false, 6>>;
}

void add_amx_twin(Kernels& kernels) {
  add_avx512_bf16_twin(kernels);
  use_matrix_unit<TwinWithMatrixUnit, avx512_vnni_twin_kernels>(kernels);
}

}  // namespace kbit::cpu
