// Loads the modules that link to NVIDIA's libraries.
#pragma once

#include <memory>
#include <vector>

#include "backend/cuda/device.h"

namespace kbit::cuda {

/// Looks for NVIDIA's driver, without loading kbit's CUDA module.
bool has_driver();

/// Throws if there is no GPU. It creates no CUDA context, and so takes no GPU memory.
std::vector<GpuId> list_gpus();
std::unique_ptr<Device> open_gpu(int index);
Communicator::Id make_communicator_id();
/// Returns once all `size` ranks have joined.
std::unique_ptr<Communicator> join_ranks(Device& device, const Communicator::Id& id, int rank,
                                         int size);

}  // namespace kbit::cuda
