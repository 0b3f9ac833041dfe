// CopyStream, over the CUDA runtime.
#pragma once

#include <array>

#include "backend/cuda/copy_stream.h"
#include "backend/cuda/device.h"
#include "backend/cuda/module/status.h"

namespace kbit::cuda {

class RuntimeCopyStream final : public CopyStream {
 public:
  explicit RuntimeCopyStream(Device& device) : device_(device) {
    select();
    check(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking), "starting a second stream");
    for (Events& events : events_) {
      for (cudaEvent_t* event : {&events.filled, &events.released})
        check(cudaEventCreateWithFlags(event, cudaEventDisableTiming), "starting a second stream");
    }
  }
  RuntimeCopyStream(const RuntimeCopyStream&) = delete;
  RuntimeCopyStream& operator=(const RuntimeCopyStream&) = delete;
  ~RuntimeCopyStream() override {
    finish();
    for (const Events& events : events_) {
      cudaEventDestroy(events.filled);
      cudaEventDestroy(events.released);
    }
    cudaStreamDestroy(stream_);
  }

  /// Waits for all uploads, and leaves any failure for a later call to report.
  void finish() noexcept { cudaStreamSynchronize(stream_); }

  bool pin(std::byte* memory, size_t bytes) override {
    select();
    if (cudaHostRegister(memory, bytes, cudaHostRegisterPortable) == cudaSuccess) return true;
    cudaGetLastError();
    return false;
  }

  void unpin(std::byte* memory) noexcept override {
    finish();
    cudaHostUnregister(memory);
  }

  void upload(int buffer, std::span<const Upload> copies) override {
    select();
    check(cudaStreamWaitEvent(stream_, events_.at(buffer).released, 0), kUploading);
    for (const auto& [target, source, bytes] : copies)
      check(cudaMemcpyAsync(target, source, bytes, cudaMemcpyHostToDevice, stream_), kUploading);
    check(cudaEventRecord(events_.at(buffer).filled, stream_), kUploading);
  }

  void wait(int buffer) override {
    select();
    check(cudaEventSynchronize(events_.at(buffer).filled), kUploading);
  }

  void acquire(int buffer) override {
    check(cudaStreamWaitEvent(main_stream(), events_.at(buffer).filled, 0), kUploading);
  }

  void release(int buffer) override {
    check(cudaEventRecord(events_.at(buffer).released, main_stream()), kUploading);
  }

 private:
  static constexpr const char* kUploading = "an upload of weights";

  struct Events {
    cudaEvent_t filled = nullptr;
    cudaEvent_t released = nullptr;
  };

  /// Makes the device the calling thread's.
  void select() const { device_.native_stream(); }
  cudaStream_t main_stream() const { return static_cast<cudaStream_t>(device_.native_stream()); }

  Device& device_;
  cudaStream_t stream_ = nullptr;
  std::array<Events, kBuffers> events_;
};

}  // namespace kbit::cuda
