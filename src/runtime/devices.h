// Turns --device into a back end. All GPUs are opened here, so none is used before its self-test.
#pragma once

#include <memory>
#include <optional>
#include <string_view>

#include "backend/backend.h"
#include "backend/cuda/device.h"
#include "kbit/error.h"
#include "kbit/model.h"

namespace kbit {

/// The card, its driver or NVIDIA's libraries do not work. "auto" then means the CPU.
class UnusableGpu : public Error {
 public:
  using Error::Error;
};

/// `device` is "auto", "cpu", "cuda", "cuda:N" or "reference". `threads` of 0 picks the machine's
/// default.
std::unique_ptr<Backend> open_checked_device(std::string_view device, int threads);

/// The device that the options name, or the GPU that they assume.
std::unique_ptr<Backend> open_device_for(const LoadOptions& options);

/// The GPU that "auto" selects, not yet checked. If there is none, `reason` says why.
Choice<std::optional<cuda::GpuId>> find_gpu();

void warn_of_cpu_fallback(const Error& failure);

}  // namespace kbit
