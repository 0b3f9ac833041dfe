#pragma once

#include <cstdint>
#include <memory>

#include "backend/cuda/device.h"
#include "kbit/error.h"

namespace kbit::cuda {

/// A GPU of `total_bytes` that is not present, for making memory plans. It needs no driver, runs
/// nothing, and throws an Error if it is asked for a result.
std::unique_ptr<Device> assume_gpu(std::uint64_t total_bytes);

Error assumed_gpu_error();

}  // namespace kbit::cuda
