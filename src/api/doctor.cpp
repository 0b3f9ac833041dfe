#include "kbit/doctor.h"

#include <algorithm>

#include <fmt/core.h>

#include "backend/conformance.h"
#include "backend/cpu/cpu_backend.h"
#include "backend/cpu/isa.h"
#include "backend/cuda/self_check.h"
#include "backend/devices.h"
#include "base/machine.h"
#include "dist/launcher.h"
#include "formats/repository.h"

namespace kbit {
namespace {

Choice<std::string> find_mpi() {
  try {
    const Mpi& mpi = load_mpi();
    const std::string launcher = mpi.open_mpi_launcher();
    return {mpi.version(), fs::exists(launcher) ? "-tp starts ranks with " + launcher
                                                : "ranks need a launcher of yours"};
  } catch (const Error& failure) {
    return {"none", failure.what()};
  }
}

}  // namespace

Diagnosis diagnose() {
  const auto [gpu, reason] = find_gpu(1);
  Diagnosis diagnosis{.cpu = cpu_name(),
                      .device = {gpu ? gpu->info().device : "cpu", reason},
                      .isa = cpu::choose_isa(),
                      .isas = cpu::available_isas(),
                      .threads = default_threads(),
                      .memory_bytes = gpu ? gpu->memory_budget(0) : memory_budget(0),
                      .cache = hub_cache_folder(),
                      .mpi = find_mpi()};
  if (gpu) {
    diagnosis.device.reason +=
        fmt::format(", with the kernels for {}, which kbit's own tests have run only in emulation",
                    gpu->info().isa);
    diagnosis.checks = cuda::check_gpu(*gpu);
  }
  for (const std::string& isa : diagnosis.isas) {
    if (cpu::is_twin(isa) && isa != diagnosis.isa.value) continue;
    cpu::CpuBackend backend(isa, diagnosis.threads.value);
    const std::vector<KernelCheck> checks = check_conformance(backend, Effort::quick).checks;
    diagnosis.checks.insert(diagnosis.checks.end(), checks.begin(), checks.end());
  }
  diagnosis.ok = std::ranges::all_of(diagnosis.checks, &KernelCheck::ok);
  return diagnosis;
}

}  // namespace kbit
