// The register-tiled microkernels of the GEMM, over a block format: see gemm_gemv.h.
#pragma once

#include "backend/cpu/kernels/matmul/integer_blocks.h"
#include "backend/cpu/kernels/matmul/line_prefetcher.h"

namespace kbit::cpu {

/// What a large GEMM prefetches while it multiplies a tile.
template <class V>
struct TilePrefetcher {
  KBIT_INLINE void before_block() {
    weights.step();
    inputs.step();
    issue_prefetch(queue);
  }
  KBIT_INLINE void before_eighth() {}

  LinePrefetcher<V> weights;
  LinePrefetcher<V> inputs;
  PrefetchQueue* queue;
};

/// Prefetches a stream of weights at an even pace, which keeps the memory busy all the time.
template <class V>
struct StreamPrefetcher {
  KBIT_INLINE void before_block() {}
  KBIT_INLINE void before_eighth() {
    // The compiler would gather all eighths into one burst, which stalls the core.
    asm volatile("" : "+r"(next) : : "memory");
    __builtin_prefetch(next);
    for (size_t at = kLine; at < step; at += kLine) __builtin_prefetch(next + at);
    next += step;
  }

  const std::byte* next;
  size_t step;
};

/// Adds `count` blocks times one tile of tokens to `out`, or replaces `out` if `is_first`.
template <class V, class Format, int T, class Prefetcher>
[[gnu::noinline]] void add_tile(const PackedMatrix& matrix, const std::byte* block,
                                std::int64_t count, const typename Format::Input* x,
                                std::int64_t width, float* out, std::int64_t stride, bool is_first,
                                const Prefetcher& first_prefetches) {
  const Format format(matrix);
  Prefetcher prefetcher = first_prefetches;
  typename V::F sums[T][2];
  KBIT_UNROLL
  for (int i = 0; i < 2 * T; ++i) {
    sums[i / 2][i % 2] = is_first ? V::splat(0) : V::load(out + i / 2 * stride + i % 2 * V::kLanes);
  }
  for (std::int64_t b = 0; b < count; ++b, block += block_bytes(format), x += width) {
    prefetcher.before_block();
    format.add(block, x, sums, [&](int) KBIT_LAMBDA { prefetcher.before_eighth(); });
  }
  // The compiler would keep all the addresses from above, and spill them.
  asm volatile("" : "+r"(out));
  KBIT_UNROLL
  for (int i = 0; i < 2 * T; ++i)
    V::store(out + i / 2 * stride + i % 2 * V::kLanes, sums[i / 2][i % 2]);
}

/// The microkernel for two panels at once. `gap` is their distance in the matrix that is
/// prefetched.
template <class V, class Format, int T>
[[gnu::noinline]] void add_tile_pair(typename Format::Words words, std::int64_t count,
                                     const QuantizedBlock* x, std::int64_t width, float* out,
                                     std::int64_t stride, bool is_first, LinePrefetcher<V> weights,
                                     size_t gap, LinePrefetcher<V> inputs,
                                     PrefetchQueue* prefetches) {
  for (; count > 0; --count, x += width, is_first = false) {
    weights.step_twice(gap);
    inputs.step();
    issue_prefetch(prefetches);
    Format::template add_pair<T>(words, x, out, stride, is_first);
    words = {words.block + Format::kBytes, words.next_panel + Format::kBytes};
  }
}

}  // namespace kbit::cpu
