#include "kbit/doctor.h"

#include <algorithm>

#include <fmt/core.h>

#include "backend/conformance.h"
#include "backend/cpu/cpu_backend.h"
#include "backend/cpu/isa.h"
#include "backend/cuda/cuda_backend.h"
#include "base/os/machine.h"
#include "dist/launcher.h"
#include "formats/hub/settings.h"
#include "runtime/devices.h"
#include "runtime/gpu_check.h"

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
  const auto [gpu, reason] = find_gpu();
  const GpuVerdict verdict = gpu ? check_gpu(*gpu) : GpuVerdict();
  Diagnosis diagnosis{.cpu = cpu_name(),
                      .device = {"cpu", gpu ? verdict.failure : reason},
                      .isa = cpu::choose_isa(),
                      .isas = cpu::available_isas(),
                      .threads = default_threads(),
                      .memory_bytes = memory_budget(0),
                      .cache = hub::cache_folder(),
                      .mpi = find_mpi(),
                      .checks = verdict.checks};
  if (gpu && verdict.failure.empty()) {
    const cuda::CudaBackend backend(gpu->index, 1);
    diagnosis.device = {backend.info().device,
                        fmt::format("{}, with the kernels for {}", gpu->name, backend.info().isa)};
    diagnosis.memory_bytes = backend.memory_budget(0);
  }
  for (const std::string& isa : diagnosis.isas) {
    if (cpu::is_emulation(isa) && isa != diagnosis.isa.value) continue;
    cpu::CpuBackend backend(isa, diagnosis.threads.value);
    const std::vector<KernelCheck> checks = check_conformance(backend, Effort::quick).checks;
    diagnosis.checks.insert(diagnosis.checks.end(), checks.begin(), checks.end());
  }
  diagnosis.ok = verdict.failure.empty() && std::ranges::all_of(diagnosis.checks, &KernelCheck::ok);
  return diagnosis;
}

}  // namespace kbit
