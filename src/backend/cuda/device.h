// The interface of the CUDA module. The module alone links to NVIDIA's libraries, so kbit
// starts without them. Its failures are thrown as kbit::Error.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "backend/cuda/copy_stream.h"
#include "backend/cuda/rows.h"

namespace kbit::cuda {

/// What can be known of a GPU without creating a context.
struct GpuId {
  int index = 0;
  std::string name;
  /// A string that changes with the GPU, the driver and the libraries.
  std::string identity;
};

struct Properties {
  /// The compute capability of the code that it runs, as in sm_90. The GPU's own may be higher.
  int capability = 0;
  /// The number of SMs.
  int processors = 0;
  std::uint64_t total_bytes = 0;

  bool has_bfloat16() const { return capability >= 80; }
};

enum class MemoryKind {
  device,
  /// Host memory that kernels can read.
  pinned,
  /// Unified memory, which is paged out to the host when the device is full.
  managed,
};

struct Grid {
  std::int64_t x = 1;
  std::int64_t y = 1;
  std::int64_t z = 1;
};

/// result [m, n] = factor * a [m, k] · b [k, n] + plus, with float32 sums. A transposed operand is
/// stored the other way round. `plus` may be absent, or the result itself.
struct Gemm {
  Rows a;
  Rows b;
  Rows result;
  Rows plus;
  std::int64_t m = 0;
  std::int64_t n = 0;
  std::int64_t k = 0;
  float factor = 1;
  bool a_transposed = false;
  bool b_transposed = false;
};

struct Kernel;

class Graph {
 public:
  virtual ~Graph() = default;
  virtual void launch() = 0;
};

/// One GPU with its main stream, on which work takes effect in order and after the call returns.
class Device {
 public:
  virtual ~Device() = default;

  virtual const Properties& properties() const = 0;
  virtual std::uint64_t free_bytes() = 0;
  /// Returns null if there is no room.
  virtual std::byte* allocate(size_t bytes, MemoryKind kind) = 0;
  /// Waits for both streams first.
  virtual void release(std::byte* memory, MemoryKind kind) noexcept = 0;

  /// `source` is ordinary host memory, and may be reused at once.
  virtual void write(void* target, const void* source, size_t bytes) = 0;
  /// `target` is valid after `wait`.
  virtual void read(const void* source, void* target, size_t bytes) = 0;
  virtual void wait() = 0;

  /// A kernel's name is the typeid name of its one argument's type.
  virtual const Kernel& find_kernel(std::string_view name, int variant) = 0;
  virtual void launch(const Kernel& kernel, const Grid& grid, const void* arguments) = 0;
  virtual void multiply(const Gemm& gemm) = 0;

  /// Captures what `enqueue` launches in a CUDA graph, without running it. Returns null on failure.
  virtual std::unique_ptr<Graph> capture(const std::function<void()>& enqueue) = 0;

  /// The second stream, which is made on first use.
  virtual CopyStream& copy_stream() = 0;

  /// Makes the device the calling thread's, and gives its cudaStream_t.
  virtual void* native_stream() = 0;
};

/// An NCCL communicator, for ranks with a GPU each.
class Communicator {
 public:
  /// One rank makes the id, and all join with it.
  using Id = std::array<char, 128>;

  virtual ~Communicator() = default;
  virtual void all_reduce_sum(float* values, size_t count) = 0;
};

}  // namespace kbit::cuda

extern "C" {
[[gnu::visibility("default")]] void kbit_cuda_list(std::vector<kbit::cuda::GpuId>* gpus);
/// The caller owns what these return.
[[gnu::visibility("default")]] kbit::cuda::Device* kbit_cuda_open(int index);
[[gnu::visibility("default")]] void kbit_nccl_make_id(kbit::cuda::Communicator::Id* id);
[[gnu::visibility("default")]] kbit::cuda::Communicator* kbit_nccl_join(
    kbit::cuda::Device* device, const kbit::cuda::Communicator::Id* id, int rank, int size);
}
