#include "backend/cpu/isa/avx512.h"
#include "backend/cpu/kernels/table.h"

namespace kbit::cpu {

const Kernels& avx512_vnni_kernels() {
  return kKernels<Avx512Vnni>;
}

}  // namespace kbit::cpu
