#include "backend/cuda/assumed_device.h"

#include <algorithm>
#include <map>

#include "backend/cuda/kernels/table.h"
#include "base/error.h"
#include "base/pages.h"

namespace kbit::cuda {
namespace {

class AssumedDevice final : public Device {
 public:
  /// It has the properties of a GeForce RTX 3060.
  explicit AssumedDevice(std::uint64_t total_bytes)
      : properties_{.capability = 86, .processors = 28, .total_bytes = total_bytes} {}

  const Properties& properties() const override { return properties_; }
  std::uint64_t free_bytes() override {
    // The driver's context and cuBLASLt take about this much.
    constexpr std::uint64_t kContextBytes = 500'000'000;
    return properties_.total_bytes - std::min(kContextBytes, properties_.total_bytes / 16);
  }
  std::byte* allocate(size_t bytes, MemoryKind /*kind*/) override {
    auto pages = std::make_unique<Pages>(bytes, Pages::Size::small);
    std::byte* memory = pages->data();
    allocations_[memory] = std::move(pages);
    return memory;
  }
  void release(std::byte* memory, MemoryKind /*kind*/) noexcept override {
    allocations_.erase(memory);
  }

  void write(void* /*target*/, const void* /*source*/, size_t /*bytes*/) override {}
  void read(const void* /*source*/, void* /*target*/, size_t /*bytes*/) override {
    throw assumed_gpu_error();
  }
  void wait() override {}
  const Kernel& find_kernel(std::string_view /*name*/, int /*variant*/) override { return kernel_; }
  void launch(const Kernel& /*kernel*/, const Grid& /*grid*/, const void* /*arguments*/) override {}
  void multiply(const Gemm& /*gemm*/) override {}
  std::unique_ptr<Graph> capture(const std::function<void()>& /*enqueue*/) override { return {}; }
  CopyStream& copy_stream() override { throw assumed_gpu_error(); }
  void* native_stream() override { throw assumed_gpu_error(); }

 private:
  Properties properties_;
  Kernel kernel_{};
  std::map<std::byte*, std::unique_ptr<Pages>> allocations_;
};

}  // namespace

std::unique_ptr<Device> assume_gpu(std::uint64_t total_bytes) {
  return std::make_unique<AssumedDevice>(total_bytes);
}

Error assumed_gpu_error() {
  return error("--assume-gpu-memory plans for a GPU that is not present, so nothing can run on it")
      .cure(
          "leave it out, or use it with `kbit inspect` or --dry-run; --max-memory caps a real GPU");
}

}  // namespace kbit::cuda
