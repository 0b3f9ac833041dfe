#pragma once

#include <cstddef>

namespace kbit::cpu {

/// Bytes in a cache line.
inline constexpr size_t kLine = 64;

/// Addresses that a thread will need after its current work. A burst of prefetches would stall the
/// core, so kernels issue them a few at a time while they multiply. It does not affect results.
///
/// Its functions are always inlined, so kernels of any instruction set may call them.
class PrefetchQueue {
 public:
  /// Queues a range. Entries beyond what an L2 cache can spare are dropped.
  [[gnu::always_inline]] void add(const void* memory, size_t bytes) {
    for (size_t at = 0; at < bytes && count_ < kMax; at += kBytes)
      addresses_[count_++] = static_cast<const std::byte*>(memory) + at;
  }

  [[gnu::always_inline]] void clear() { count_ = issued_ = 0; }

  [[gnu::always_inline]] void issue() {
    if (issued_ == count_) return;
    const std::byte* address = addresses_[issued_++];
#pragma GCC unroll 4
    for (size_t at = 0; at < kBytes; at += kLine) __builtin_prefetch(address + at, 0, 2);
  }

  [[gnu::always_inline]] void issue(int count) {
    for (; count > 0; --count) issue();
  }

 private:
  static constexpr size_t kBytes = 4 * kLine;
  static constexpr int kMax = 1024;

  int count_ = 0;
  int issued_ = 0;
  const std::byte* addresses_[kMax];
};

[[gnu::always_inline]] inline void issue_prefetch(PrefetchQueue* prefetches) {
  if (prefetches != nullptr) prefetches->issue();
}

}  // namespace kbit::cpu
