// No GPU is used before it has agreed with the reference back end. The verdict is kept in
// $XDG_CACHE_HOME/kbit, for that card, driver and build.
#pragma once

#include <string>
#include <vector>

#include "backend/cuda/device.h"
#include "kbit/doctor.h"

namespace kbit {

/// The time limit of a check. The driver may first have to compile all kernels from PTX.
inline constexpr unsigned kGpuCheckSeconds = 300;

struct GpuVerdict {
  /// The kernels' results. Empty if the check did not finish.
  std::vector<KernelCheck> checks;
  /// A message that names the GPU and what went wrong. Empty if the GPU passed.
  std::string failure;
};

/// Runs the quick conformance suite and a whole model in a child process, and stores the verdict.
GpuVerdict check_gpu(const cuda::GpuId& gpu);
/// Returns the cached GpuVerdict::failure, or runs the check if none is cached.
std::string gpu_failure(const cuda::GpuId& gpu);

}  // namespace kbit
