// Warp and block reductions, for the threads that work on one row together.
#pragma once

#include <cmath>
#include <cstring>

#include <ptx.h>

#include "backend/cuda/rows.h"

namespace kbit::cuda {

// The compiler does not know that a thread's index is never negative.

KBIT_DEVICE int lane_index() {
  return thread_index() & (kWarpLanes - 1);
}
KBIT_DEVICE int warp_index() {
  return static_cast<int>(static_cast<unsigned>(thread_index()) / kWarpLanes);
}
/// The thread's index among all those of a one-dimensional grid.
KBIT_DEVICE std::int64_t flat_index() {
  return std::int64_t{block_index().x} * kBlockThreads + thread_index();
}

template <class T>
KBIT_DEVICE T lesser(T a, T b) {
  return b < a ? b : a;
}
template <class T>
KBIT_DEVICE T greater(T a, T b) {
  return a < b ? b : a;
}
KBIT_DEVICE bool is_finite(float x) {
  return fabsf(x) < HUGE_VALF;
}
KBIT_DEVICE bool is_nan(float x) {
  return !(fabsf(x) <= HUGE_VALF);
}

struct Sum {
  template <class T>
  KBIT_DEVICE T operator()(T a, T b) const {
    return a + b;
  }
};

/// The maximum, which propagates NaN.
struct Max {
  KBIT_DEVICE float operator()(float a, float b) const { return a > b || is_nan(a) ? a : b; }
};

template <class Score>
struct Ranked {
  Score score;
  int index;
};

/// The higher score, and on a tie the lower index.
struct ArgMax {
  template <class Score>
  KBIT_DEVICE Ranked<Score> operator()(Ranked<Score> a, Ranked<Score> b) const {
    return a.score > b.score || (a.score == b.score && a.index < b.index) ? a : b;
  }
};

template <class T>
KBIT_DEVICE T shuffle(T value, int from_lane) {
  std::uint32_t words[sizeof(T) / 4];
  memcpy(words, &value, sizeof(T));
  KBIT_UNROLL
  for (std::uint32_t& word : words) word = shuffle_word(word, from_lane);
  memcpy(&value, words, sizeof(T));
  return value;
}

/// Reduces over each run of `Lanes` lanes, all of which get the result.
template <int Lanes, class T, class Combine>
KBIT_DEVICE T reduce_lanes(T value, const Combine& combine) {
  KBIT_UNROLL
  for (int distance = 1; distance < Lanes; distance *= 2)
    value = combine(value, shuffle(value, lane_index() ^ distance));
  return value;
}

// Warp and Block are the two thread groups. A Block lies in shared memory. `number` counts the
// groups of a grid, and `rank` the threads of a group.

struct Warp {
  static constexpr int kSize = kWarpLanes;

  KBIT_DEVICE static std::int64_t number() { return flat_index() / kWarpLanes; }
  KBIT_DEVICE static int rank() { return lane_index(); }
  template <class T, class Combine>
  KBIT_DEVICE static T reduce(T value, const Combine& combine) {
    return reduce_lanes<kWarpLanes>(value, combine);
  }
};

template <int Threads = kBlockThreads>
class Block {
 public:
  static constexpr int kSize = Threads;

  KBIT_DEVICE static std::int64_t number() { return block_index().x; }
  KBIT_DEVICE static int rank() { return thread_index(); }
  template <class T, class Combine>
  KBIT_DEVICE T reduce(T value, const Combine& combine) {
    static_assert(sizeof(T) <= sizeof(Words));
    T* slots = reinterpret_cast<T*>(slots_);
    value = Warp::reduce(value, combine);
    if (lane_index() == 0) slots[warp_index()] = value;
    sync_block();
    value = slots[lane_index() % kWarps];
    sync_block();
    return reduce_lanes<kWarps>(value, combine);
  }

 private:
  static constexpr int kWarps = Threads / kWarpLanes;
  Words slots_[kWarps];
};

}  // namespace kbit::cuda
