#include "backend/cpu/isa.h"

#include <algorithm>

#include <fmt/format.h>

#include "base/cpu_features.h"
#include "base/error.h"
#include "base/machine.h"

namespace kbit::cpu {
namespace {

struct Isa {
  std::string_view name;
  const Kernels& (*kernels)();
  void (*multiply_pairs)(const Product&) = nullptr;
};

std::vector<Isa> runnable_isas() {
  std::vector<Isa> isas;
#ifdef __x86_64__
  const CpuFeatures features = cpu_features();
  if (features.avx512_bf16) {
    isas.push_back({"avx512-bf16", avx512_vnni_kernels, avx512_multiply_pairs});
  }
  if (features.avx512_vnni) isas.push_back({"avx512-vnni", avx512_vnni_kernels});
  if (features.avx2) isas.push_back({"avx2", avx2_kernels});
#endif
  isas.push_back({"avx512-vnni-twin", avx512_vnni_twin_kernels});
  isas.push_back({"avx512-bf16-twin", avx512_vnni_twin_kernels, avx512_twin_multiply_pairs});
  isas.push_back({"avx2-twin", avx2_twin_kernels});
  return isas;
}

}  // namespace

std::vector<std::string> available_isas() {
  std::vector<std::string> names;
  for (const Isa& isa : runnable_isas()) names.emplace_back(isa.name);
  return names;
}

Choice<std::string> choose_isa() {
  if (const auto forced = environment("KBIT_ISA")) {
    kernels_for(*forced);
    return {*forced, "set by KBIT_ISA"};
  }
  const std::string best = available_isas().front();
  return {best, best.ends_with("-twin") ? "plain C++, which is slow: this CPU has no tuned kernels"
                                        : "the best that this CPU has"};
}

Kernels kernels_for(std::string_view isa) {
  const std::vector<Isa> isas = runnable_isas();
  const auto found = std::ranges::find(isas, isa, &Isa::name);
  if (found == isas.end()) {
    throw error("KBIT_ISA asks for '{}', which is no instruction set that this CPU can run", isa)
        .cure("unset it, or choose one of {}", fmt::join(available_isas(), ", "));
  }
  Kernels kernels = found->kernels();
  kernels.multiply_pairs = found->multiply_pairs;
  return kernels;
}

}  // namespace kbit::cpu
