#include "runtime/devices.h"

#include <cstdlib>

#include "backend/cuda/assumed_device.h"
#include "backend/cuda/modules.h"
#include "backend/cuda/offload/offload_backend.h"
#include "backend/devices.h"
#include "base/error.h"
#include "base/log.h"
#include "base/os/machine.h"
#include "base/strings.h"
#include "runtime/gpu_check.h"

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

template <class Work>
auto rethrow_as_unusable_gpu(const Work& work) {
  try {
    return work();
  } catch (const Error& failure) {
    throw UnusableGpu(failure.cause(), failure.cure());
  }
}

std::unique_ptr<Backend> open_checked_gpu(const cuda::GpuId& gpu, int threads) {
  return rethrow_as_unusable_gpu([&] {
    // The check comes first, since a card in exclusive mode takes one process at a time.
    if (const std::string failure = gpu_failure(gpu); !failure.empty()) {
      throw Error(
          failure,
          spell_options("use --device cpu, and please report this; `kbit doctor` checks it again"));
    }
    return std::make_unique<cuda::OffloadBackend>(gpu.index, threads);
  });
}

}  // namespace

void warn_of_cpu_fallback(const Error& failure) {
  log::warning("using the CPU, since {}", failure.what());
}

Choice<std::optional<cuda::GpuId>> find_gpu() {
  if (gpus_are_hidden()) return {std::nullopt, "CUDA_VISIBLE_DEVICES hides all GPUs"};
  if (!cuda::has_driver()) return {std::nullopt, "there is no NVIDIA driver"};
  try {
    const cuda::GpuId first = cuda::list_gpus().at(0);
    return {first, first.name};
  } catch (const Error& failure) {
    warn_of_cpu_fallback(failure);
    return {std::nullopt, failure.cause()};
  }
}

std::unique_ptr<Backend> open_checked_device(std::string_view device, int threads) {
  if (threads == 0) threads = default_threads().value;
  if (const std::optional<int> index = gpu_index(device)) {
    const std::vector<cuda::GpuId> gpus = rethrow_as_unusable_gpu(cuda::list_gpus);
    if (*index >= std::ssize(gpus))
      throw error("there is no cuda:{}", *index).cure("the last GPU is cuda:{}", gpus.size() - 1);
    return open_checked_gpu(gpus[*index], threads);
  }
  if (device == "auto") {
    try {
      if (const auto gpu = find_gpu().value) return open_checked_gpu(*gpu, threads);
    } catch (const UnusableGpu& failure) {
      warn_of_cpu_fallback(failure);
    }
    return open_device("cpu", threads);
  }
  if (device == "cpu" || device == "reference") return open_device(device, threads);
  throw error("there is no device '{}'", device)
      .cure("set --device to auto, cpu, cuda, cuda:N or reference");
}

std::unique_ptr<Backend> open_device_for(const LoadOptions& options) {
  if (options.assume_gpu_memory == 0) return open_checked_device(options.device, options.threads);
  if (options.assume_gpu_memory < 1'000'000) {
    throw error("--assume-gpu-memory is {}", format_bytes(options.assume_gpu_memory))
        .cure("give it a unit, as in 12GB");
  }
  if (options.device != "auto" && !gpu_index(options.device)) {
    throw error("--assume-gpu-memory is given, but --device is {}", options.device)
        .cure("leave one of them out");
  }
  return std::make_unique<cuda::OffloadBackend>(
      cuda::assume_gpu(options.assume_gpu_memory), gpu_index(options.device).value_or(0),
      options.threads != 0 ? options.threads : default_threads().value, cuda::Pooling::on);
}

}  // namespace kbit
