#pragma once

#include "backend/cpu/kernels/vector_math.h"

namespace kbit::cpu {

/// Prefetches a contiguous range, a few cache lines per step, since a long burst would stall the
/// core.
template <class V>
struct LinePrefetcher {
  KBIT_INLINE void step() {
    for (int i = 0; i < lines_per_block; ++i, next += kLine) __builtin_prefetch(next, 0, 2);
  }

  /// Also prefetches the lines `gap` bytes further on.
  KBIT_INLINE void step_twice(size_t gap) {
    for (int i = 0; i < lines_per_block; ++i, next += kLine) {
      __builtin_prefetch(next, 0, 2);
      __builtin_prefetch(next + gap, 0, 2);
    }
  }

  const std::byte* next;
  int lines_per_block;
};

}  // namespace kbit::cpu
