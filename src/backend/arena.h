#pragma once

#include <cstddef>
#include <memory>

namespace kbit {

/// Host memory for intermediate results. It always hands out the lowest free addresses, which keeps
/// the caches warm and the resident size near what is in use. It gives nothing back to the system,
/// so work that repeats itself allocates nothing. For one thread at a time.
class Arena {
 public:
  Arena();

  /// Aligned to a cache line. May outlive the arena.
  std::shared_ptr<std::byte> take(size_t bytes);

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace kbit
