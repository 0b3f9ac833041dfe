#pragma once

#include <cstddef>
#include <functional>
#include <memory>

namespace kbit {

/// The pool allocator for intermediate results. It always hands out the lowest free addresses,
/// which keeps the CPU caches warm and the resident size near what is in use. It frees nothing
/// until `trim`, so work that repeats itself allocates nothing. It is not thread-safe.
class Arena {
 public:
  /// Allocates a chunk, or returns null if there is no room.
  using Source = std::function<std::shared_ptr<std::byte>(size_t bytes)>;

  static constexpr size_t kHostChunkBytes = size_t{512} << 20;

  /// An arena of host memory, aligned to a cache line.
  explicit Arena(size_t min_chunk_bytes = kHostChunkBytes);
  Arena(Source source, size_t min_chunk_bytes, size_t alignment);

  /// The result may outlive the arena. It is null if the source has no room.
  std::shared_ptr<std::byte> take(size_t bytes);
  /// Releases the chunks that are wholly free, and on the host the free pages of the others.
  void trim();

 private:
  Source source_;
  size_t min_chunk_bytes_;
  size_t alignment_;
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace kbit
