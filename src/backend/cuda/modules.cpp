#include "backend/cuda/modules.h"

#include <dlfcn.h>

#include "base/error.h"
#include "base/os/machine.h"
#include "base/os/modules.h"

namespace kbit::cuda {
namespace {

constexpr const char* kLibraryCure =
    "add the CUDA toolkit's libraries to LD_LIBRARY_PATH, or use --device cpu";
constexpr Module kCudaModule{"cuda", "build kbit where nvcc is installed, or use --device cpu",
                             kLibraryCure};
constexpr Module kNcclModule{
    "nccl", "build kbit where nvcc with NCCL is installed, or use --device cpu", kLibraryCure};

}  // namespace

bool has_driver() {
  return environment(kModulesVariable) || dlopen("libcuda.so.1", RTLD_LAZY | RTLD_LOCAL) != nullptr;
}

std::vector<GpuId> list_gpus() {
  if (!has_driver()) {
    throw error("there is no NVIDIA driver on this machine")
        .cure("install it, or use --device cpu");
  }
  std::vector<GpuId> gpus;
  kCudaModule.function<decltype(kbit_cuda_list)>("kbit_cuda_list")(&gpus);
  return gpus;
}

std::unique_ptr<Device> open_gpu(int index) {
  return std::unique_ptr<Device>(
      kCudaModule.function<decltype(kbit_cuda_open)>("kbit_cuda_open")(index));
}

Communicator::Id make_communicator_id() {
  Communicator::Id id{};
  kNcclModule.function<decltype(kbit_nccl_make_id)>("kbit_nccl_make_id")(&id);
  return id;
}

std::unique_ptr<Communicator> join_ranks(Device& device, const Communicator::Id& id, int rank,
                                         int size) {
  return std::unique_ptr<Communicator>(
      kNcclModule.function<decltype(kbit_nccl_join)>("kbit_nccl_join")(&device, &id, rank, size));
}

}  // namespace kbit::cuda
