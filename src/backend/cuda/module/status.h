// Turns the CUDA runtime's status codes into errors.
#pragma once

#include <string>

#include <cuda_runtime_api.h>

#include "kbit/error.h"

namespace kbit::cuda {

inline void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  // This clears a non-fatal error, so that a later call does not report it again.
  cudaGetLastError();
  const char* cure = "use --device cpu, and please report this";
  if (status == cudaErrorInsufficientDriver) cure = "update NVIDIA's driver, or use --device cpu";
  if (status == cudaErrorNoDevice) cure = "check nvidia-smi and CUDA_VISIBLE_DEVICES";
  if (status == cudaErrorMemoryAllocation) cure = "free some of its memory, or use --device cpu";
  if (status == cudaErrorNoKernelImageForDevice)
    cure = "build kbit with this card in CUDA_ARCHITECTURES (75 or more), or use --device cpu";
  throw Error(std::string("the GPU failed in ") + doing + ": " + cudaGetErrorString(status), cure);
}

}  // namespace kbit::cuda
