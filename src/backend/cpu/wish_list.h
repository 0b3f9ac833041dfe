#pragma once

#include <cstddef>

namespace kbit::cpu {

/// Bytes in a cache line.
inline constexpr size_t kLine = 64;

/// Memory that a thread will need after its present work. A core that asks for much at once only
/// waits, so kernels grant the wishes one at a time while they multiply. It changes no bit.
///
/// Its functions are never out of line, so kernels of any instruction set may call them.
class WishList {
 public:
  /// Wishes beyond what a second-level cache can spare are dropped.
  [[gnu::always_inline]] void add(const void* memory, size_t bytes) {
    for (size_t at = 0; at < bytes && count_ < kMost; at += kBytes)
      wishes_[count_++] = static_cast<const std::byte*>(memory) + at;
  }

  [[gnu::always_inline]] void grant() {
    if (granted_ == count_) return;
    const std::byte* wish = wishes_[granted_++];
#pragma GCC unroll 4
    for (size_t at = 0; at < kBytes; at += kLine) __builtin_prefetch(wish + at, 0, 2);
  }

  [[gnu::always_inline]] void grant(int count) {
    for (; count > 0; --count) grant();
  }

 private:
  static constexpr size_t kBytes = 4 * kLine;
  static constexpr int kMost = 1024;

  int count_ = 0;
  int granted_ = 0;
  const std::byte* wishes_[kMost];
};

[[gnu::always_inline]] inline void grant_any(WishList* wishes) {
  if (wishes != nullptr) wishes->grant();
}

}  // namespace kbit::cpu
