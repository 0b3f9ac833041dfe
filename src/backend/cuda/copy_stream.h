// The part of the CUDA module's interface that uploads weights while kernels run.
#pragma once

#include <cstddef>
#include <span>

namespace kbit::cuda {

struct Upload {
  std::byte* target;
  const std::byte* source;
  size_t bytes;
};

/// A device's second stream, which fills two buffers in turn while the main stream reads the other.
/// Only `wait` blocks the host. No call may come during a graph's capture.
class CopyStream {
 public:
  static constexpr int kBuffers = 2;

  virtual ~CopyStream() = default;

  /// Page-locks host memory, so that uploads from it are asynchronous and at full speed. Returns
  /// false if the system refuses. Uploads from that memory then still work.
  virtual bool pin(std::byte* memory, size_t bytes) = 0;
  /// Waits for all uploads first.
  virtual void unpin(std::byte* memory) noexcept = 0;

  /// Starts these copies, once the main stream has reached the buffer's last `release`.
  virtual void upload(int buffer, std::span<const Upload> copies) = 0;
  /// Returns when the buffer's last upload has read its sources.
  virtual void wait(int buffer) = 0;
  /// Makes the main stream's later work wait for the buffer's last upload.
  virtual void acquire(int buffer) = 0;
  /// Says that the main stream's later work does not read the buffer.
  virtual void release(int buffer) = 0;
};

}  // namespace kbit::cuda
