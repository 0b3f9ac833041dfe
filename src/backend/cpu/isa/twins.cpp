// Speed does not matter here, and inlining the twins' loops would take minutes to compile.
#define KBIT_INLINE
#define KBIT_LAMBDA
#define KBIT_UNROLL

#include "backend/cpu/isa/twin.h"
#include "backend/cpu/kernels/pair_blocks.h"
#include "backend/cpu/kernels/table.h"

namespace kbit::cpu {

const Kernels& avx2_twin_kernels() {
  return kKernels<Twin<8, true, 6>>;
}
const Kernels& avx512_vnni_twin_kernels() {
  return kKernels<Twin<16, false, 6>>;
}

void avx512_twin_multiply_pairs(const Product& product) {
  multiply_pairs<Twin<16, false, 6>>(product);
}

}  // namespace kbit::cpu
