#pragma once

#include <memory>
#include <string>

#include "backend/arena.h"
#include "backend/cuda/stream.h"

namespace kbit::cuda {

/// Without pooling, every tensor is an allocation of its own, whose bounds a sanitizer can check.
enum class Pooling { on, off };

/// A device's memory. Asking the driver for it is slow and waits for the stream, so it comes from
/// pools, in which the stream's order makes reuse safe.
class Memory {
 public:
  Memory(std::shared_ptr<Stream> stream, Pooling pooling);

  /// Work that repeats itself gets the same addresses.
  std::shared_ptr<std::byte> temporary(size_t bytes);
  std::shared_ptr<std::byte> lasting(size_t bytes);
  std::shared_ptr<std::byte> managed(size_t bytes);

  /// Pinned host memory, which kernels can read and write. Only the temporary kind is pooled.
  std::shared_ptr<std::byte> host_temporary(size_t bytes);
  std::shared_ptr<std::byte> pinned(size_t bytes) const;
  /// Pins existing host memory for as long as the result lives. Returns null if that is refused.
  std::shared_ptr<void> pin(std::byte* memory, size_t bytes) const;

  /// Gives the chunks that nothing uses back to the driver.
  void trim();

  /// The GPU memory that a call of `lasting` takes.
  std::uint64_t lasting_bytes(size_t bytes) const;
  /// Roughly the maximum that the pools hold unused.
  std::uint64_t slack_bytes() const { return chunk_bytes_ + chunk_bytes_ / 4; }
  /// An out-of-memory error quotes these figures.
  void set_plan(std::string_view figures) { plan_ = figures; }

 private:
  bool is_pooled(size_t bytes) const {
    return pooling_ == Pooling::on && bytes < chunk_bytes_ / 32;
  }
  std::shared_ptr<std::byte> from_driver(size_t bytes, MemoryKind kind) const;
  template <class Take>
  std::shared_ptr<std::byte> take_or_throw(size_t bytes, const Take& take);

  std::shared_ptr<Stream> stream_;
  Pooling pooling_;
  size_t chunk_bytes_;
  Arena temporary_;
  Arena lasting_;
  Arena on_host_;
  size_t largest_on_host_ = 0;
  std::string plan_;
};

}  // namespace kbit::cuda
