#include "backend/devices.h"

#include "backend/cpu/cpu_backend.h"
#include "backend/cpu/isa.h"
#include "backend/reference/reference_backend.h"
#include "base/error.h"
#include "base/log.h"
#include "base/machine.h"

namespace kbit {

std::unique_ptr<Backend> open_device(std::string_view device, int threads) {
  if (device == "reference") return std::make_unique<ReferenceBackend>();
  if (device != "auto" && device != "cpu") {
    throw error("this build of kbit has no device '{}'", device)
        .cure("set --device to auto, cpu or reference");
  }
  const Choice<std::string> isa = cpu::choose_isa();
  if (isa.value.ends_with("-twin")) log::warning("using the kernels {}: {}", isa.value, isa.reason);
  return std::make_unique<cpu::CpuBackend>(isa.value,
                                           threads != 0 ? threads : default_threads().value);
}

}  // namespace kbit
