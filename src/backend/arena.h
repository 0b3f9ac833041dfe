#pragma once

#include <cstddef>
#include <functional>
#include <memory>

namespace kbit {

/// Memory for intermediate results. It always hands out the lowest free addresses, which keeps the
/// caches warm and the resident size near what is in use. It gives nothing back unasked, so work
/// that repeats itself allocates nothing. For one thread at a time.
class Arena {
 public:
  /// Gives null if there is no room.
  using Source = std::function<std::shared_ptr<std::byte>(size_t bytes)>;

  /// Of host memory, aligned to a cache line.
  Arena();
  Arena(Source source, size_t least_chunk_bytes, size_t alignment);

  /// May outlive the arena. Null if the source has no room.
  std::shared_ptr<std::byte> take(size_t bytes);
  /// Gives back the chunks that are wholly free, and on the host the free pages of the others.
  void trim();

 private:
  Source source_;
  size_t least_chunk_bytes_;
  size_t alignment_;
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace kbit
