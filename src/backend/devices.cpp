#include "backend/devices.h"

#include <cstdlib>
#include <optional>

#include "backend/cpu/cpu_backend.h"
#include "backend/cpu/isa.h"
#include "backend/cuda/modules.h"
#include "backend/cuda/self_check.h"
#include "backend/reference/reference_backend.h"
#include "base/error.h"
#include "base/log.h"
#include "base/machine.h"
#include "base/strings.h"

namespace kbit {
namespace {

std::optional<int> gpu_index(std::string_view device) {
  constexpr std::string_view kPrefix = "cuda:";
  if (device == "cuda") return 0;
  if (!device.starts_with(kPrefix)) return std::nullopt;
  const int index = to_number<int>(device.substr(kPrefix.size())).value_or(-1);
  return index >= 0 ? std::optional(index) : std::nullopt;
}

bool gpus_are_hidden() {
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  return visible != nullptr && (*visible == '\0' || *visible == '-');
}

}  // namespace

Choice<std::unique_ptr<cuda::CudaBackend>> find_gpu(int threads) {
  if (gpus_are_hidden()) return {nullptr, "CUDA_VISIBLE_DEVICES hides all GPUs"};
  if (!cuda::has_driver()) return {nullptr, "there is no NVIDIA driver"};
  try {
    auto gpu = std::make_unique<cuda::CudaBackend>(0, threads);
    std::string name = gpu->properties().name;
    return {std::move(gpu), std::move(name)};
  } catch (const Error& failure) {
    log::warning("using the CPU, since {}", failure.what());
    return {nullptr, failure.cause()};
  }
}

std::unique_ptr<Backend> open_device(std::string_view device, int threads) {
  if (device == "reference") return std::make_unique<ReferenceBackend>();
  if (threads == 0) threads = default_threads().value;
  std::unique_ptr<cuda::CudaBackend> gpu;
  if (const std::optional<int> index = gpu_index(device)) {
    gpu = std::make_unique<cuda::CudaBackend>(*index, threads);
  } else if (device == "auto") {
    gpu = find_gpu(threads).value;
  } else if (device != "cpu") {
    throw error("there is no device '{}'", device)
        .cure("set --device to auto, cpu, cuda, cuda:N or reference");
  }
  if (gpu) {
    cuda::require_sound(*gpu);
    return gpu;
  }
  const Choice<std::string> isa = cpu::choose_isa();
  if (cpu::is_twin(isa.value)) log::warning("using the kernels {}: {}", isa.value, isa.reason);
  return std::make_unique<cpu::CpuBackend>(isa.value, threads);
}

}  // namespace kbit
