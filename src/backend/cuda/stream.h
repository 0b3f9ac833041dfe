#pragma once

#include <exception>
#include <map>
#include <memory>
#include <string>
#include <type_traits>
#include <typeinfo>
#include <unordered_map>
#include <utility>
#include <vector>

#include "backend/cuda/device.h"
#include "backend/cuda/kernels/elementwise.h"
#include "backend/cuda/padding.h"
#include "backend/profile.h"
#include "base/arithmetic.h"

namespace kbit::cuda {

// Grids with a thread, a warp or an 8-wide vector for each item.

inline Grid threads_for(std::int64_t count) {
  return {divide_up(count, kBlockThreads)};
}
inline Grid warps_for(std::int64_t count) {
  return {divide_up(count, kBlockWarps)};
}
inline Grid vec8s_for(std::int64_t rows, std::int64_t cols) {
  return threads_for(rows * divide_up(cols, kVecSize));
}

/// A CUDA stream with automatic graph capture. Only `read`, `wait` and large writes wait for the
/// device.
///
/// After `defer`, commands are collected until the next such wait. A list that has come before,
/// byte for byte, is replayed as a CUDA graph, so a graph can never be out of date. Small writes
/// are commands too: a kernel fetches them from pinned memory, where it also finds their sizes.
class Stream {
 public:
  explicit Stream(std::unique_ptr<Device> device);
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  ~Stream();

  Device& device() const { return *device_; }

  /// An empty grid does nothing.
  template <class Arguments>
  void launch(Arguments arguments, const Grid& grid, int variant = 0) {
    if (grid.x * grid.y * grid.z == 0) return;
    submit({run_kernel, &kernel(typeid(Arguments).name(), variant), grid}, arguments);
  }
  void multiply(Gemm gemm);
  /// Runs outside graphs: NCCL needs all ranks to capture together, but each decides for itself.
  void all_reduce_sum(Communicator& ranks, float* values, std::int64_t count);

  void write(std::byte* target, const void* source, size_t bytes);
  void read(const std::byte* source, void* target, size_t bytes);
  void wait();
  void defer() { is_deferring_ = profile_ == nullptr; }
  bool is_deferring() const { return is_deferring_; }
  /// With a profile, the stream waits for each command, and times it under its kernel's name.
  void set_profile(Profile* profile) { profile_ = profile; }
  /// Launches all the commands that have been collected.
  void flush();
  /// As `flush`, but leaves any exception for the next `flush` to throw.
  void flush_quietly() noexcept;

  /// The kernels and GEMMs so far, whether or not they ran in a graph.
  std::int64_t launches() const { return launches_; }
  std::int64_t graph_launches() const { return graph_launches_; }

 private:
  struct Command {
    void (*run)(Device& device, const Command& command, const void* arguments);
    const Kernel* kernel = nullptr;
    Grid grid;
    size_t argument_bytes = 0;
  };

  static void run_kernel(Device& device, const Command& command, const void* arguments);
  const Kernel& kernel(const char* name, int variant);

  template <class Arguments>
  void submit(Command command, Arguments& arguments) {
    static_assert(std::is_trivially_copyable_v<Arguments> && sizeof(Arguments) % 8 == 0);
    clear_padding(arguments);
    command.argument_bytes = sizeof(Arguments);
    launch_host_copies();
    submit_bytes(command, &arguments);
  }
  void submit_bytes(const Command& command, const void* arguments);
  void launch_host_copies();
  void run_all(const std::string& commands);
  void run_collected(const std::string& commands);

  std::unique_ptr<Device> device_;
  std::map<std::pair<const char*, int>, const Kernel*> kernels_;

  /// Pinned memory for the HostCopy records and then their contents. Each wait frees it for reuse.
  std::byte* staging_;
  size_t copies_launched_ = 0;
  size_t copy_count_ = 0;
  size_t content_bytes_ = 0;

  Profile* profile_ = nullptr;
  bool is_deferring_ = false;
  std::string collected_;
  std::exception_ptr failure_;

  struct KnownList {
    bool was_captured = false;
    /// Null before the capture, or if that failed.
    std::unique_ptr<Graph> graph;
  };
  std::unordered_map<std::string, KnownList> lists_;
  size_t list_bytes_ = 0;
  std::int64_t launches_ = 0;
  std::int64_t graph_launches_ = 0;
};

}  // namespace kbit::cuda
