#include "kbit/doctor.h"

#include <algorithm>

#include "backend/conformance.h"
#include "backend/cpu/cpu_backend.h"
#include "backend/cpu/isa.h"
#include "base/machine.h"
#include "formats/repository.h"

namespace kbit {

Diagnosis diagnose() {
  Diagnosis diagnosis{.cpu = cpu_name(),
                      .device = {"cpu", "the only fast device in this build"},
                      .isa = cpu::choose_isa(),
                      .isas = cpu::available_isas(),
                      .threads = default_threads(),
                      .memory_bytes = memory_budget(0),
                      .cache = hub_cache_folder()};
  for (const std::string& isa : diagnosis.isas) {
    cpu::CpuBackend backend(isa, diagnosis.threads.value);
    const std::vector<KernelCheck> checks = check_conformance(backend, Effort::quick).checks;
    diagnosis.checks.insert(diagnosis.checks.end(), checks.begin(), checks.end());
  }
  diagnosis.ok = std::ranges::all_of(diagnosis.checks, &KernelCheck::ok);
  return diagnosis;
}

}  // namespace kbit
