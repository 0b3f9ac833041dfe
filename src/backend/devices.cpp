#include "backend/devices.h"

#include "backend/cpu/cpu_backend.h"
#include "backend/cpu/isa.h"
#include "backend/reference/reference_backend.h"
#include "base/error.h"
#include "base/log.h"
#include "base/os/machine.h"

namespace kbit {

std::unique_ptr<Backend> open_device(std::string_view device, int threads) {
  if (device == "reference") return std::make_unique<ReferenceBackend>();
  KBIT_CHECK(device == "cpu");
  if (threads == 0) threads = default_threads().value;
  const Choice<std::string> isa = cpu::choose_isa();
  if (cpu::is_emulation(isa.value)) log::warning("using the kernels {}: {}", isa.value, isa.reason);
  return std::make_unique<cpu::CpuBackend>(isa.value, threads);
}

}  // namespace kbit
