#include "backend/cpu/isa.h"

#include <algorithm>

#include <fmt/format.h>

#include "backend/cpu/self_check.h"
#include "base/error.h"
#include "base/log.h"
#include "base/os/cpu_features.h"
#include "base/os/machine.h"

namespace kbit::cpu {
namespace {

struct Isa {
  std::string_view name;
  const Kernels& (*base)();
  void (*extend)(Kernels&) = nullptr;
  /// Whether it has never run on real hardware.
  bool is_untried = false;

  Kernels kernels() const {
    Kernels all = base();
    if (extend != nullptr) extend(all);
    return all;
  }
};

std::vector<Isa> runnable_isas() {
  std::vector<Isa> isas;
  [[maybe_unused]] const CpuFeatures features = cpu_features();
#if defined(__x86_64__)
  if (features.amx) isas.push_back({"amx", avx512_vnni_kernels, add_amx, true});
  if (features.avx512_bf16) isas.push_back({"avx512-bf16", avx512_vnni_kernels, add_avx512_bf16});
  if (features.avx512_vnni) isas.push_back({"avx512-vnni", avx512_vnni_kernels});
  if (features.avx_vnni) isas.push_back({"avx-vnni", avx_vnni_kernels});
  if (features.avx512) isas.push_back({"avx512", avx512_kernels});
  if (features.avx2) isas.push_back({"avx2", avx2_kernels});
#elif defined(__aarch64__)
  if (features.neon_i8mm) isas.push_back({"neon-i8mm", neon_dot_kernels, add_neon_i8mm, true});
  if (features.neon_dot) isas.push_back({"neon-dot", neon_dot_kernels, nullptr, true});
#endif
  isas.push_back({"avx512-vnni-twin", avx512_vnni_emulated_kernels});
  isas.push_back({"avx512-bf16-twin", avx512_vnni_emulated_kernels, add_avx512_bf16_emulated});
  isas.push_back({"amx-twin", avx512_vnni_emulated_kernels, add_amx_emulated});
  isas.push_back({"avx-vnni-twin", avx_vnni_emulated_kernels});
  isas.push_back({"neon-twin", neon_emulated_kernels});
  isas.push_back({"avx512-twin", avx512_emulated_kernels});
  isas.push_back({"avx2-twin", avx2_emulated_kernels});
  return isas;
}

bool is_sound(const Isa& isa) {
  if (!isa.is_untried || multiply_alike(isa.kernels(), kernels_for(emulation_of(isa.name))))
    return true;
  log::warning("the {} kernels failed their check, and are not used; please report this", isa.name);
  return false;
}

}  // namespace

std::vector<std::string> available_isas() {
  std::vector<std::string> names;
  for (const Isa& isa : runnable_isas()) names.emplace_back(isa.name);
  return names;
}

bool is_emulation(std::string_view isa) {
  return isa.ends_with("-twin");
}

std::string emulation_of(std::string_view isa) {
  if (isa.starts_with("neon")) return "neon-twin";
  return std::string(isa) + (is_emulation(isa) ? "" : "-twin");
}

Choice<std::string> choose_isa() {
  if (const auto forced = environment("KBIT_ISA")) {
    kernels_for(*forced);
    return {*forced, "set by KBIT_ISA"};
  }
  static const std::vector<Isa> kIsas = runnable_isas();
  static const Isa kBest = *std::ranges::find_if(kIsas, is_sound);
  const std::string name(kBest.name);
  if (is_emulation(name)) return {name, "plain C++, which is slow: this CPU has no tuned kernels"};
  return {name, kBest.is_untried
                    ? "the best that this CPU has; it checks itself, and was never timed"
                    : "the best that this CPU has"};
}

Kernels kernels_for(std::string_view isa) {
  const std::vector<Isa> isas = runnable_isas();
  const auto found = std::ranges::find(isas, isa, &Isa::name);
  if (found == isas.end()) {
    throw error("KBIT_ISA asks for '{}', which is no instruction set that this CPU can run", isa)
        .cure("unset it, or choose one of {}", fmt::join(available_isas(), ", "));
  }
  return found->kernels();
}

}  // namespace kbit::cpu
