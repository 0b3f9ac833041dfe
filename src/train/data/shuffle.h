#pragma once

#include <cstdint>
#include <numeric>
#include <utility>
#include <vector>

#include "base/random.h"

namespace kbit::train {

/// Returns a seeded permutation of [0, count). Each `stream` of a seed gives an independent one.
inline std::vector<std::int64_t> shuffled(std::int64_t count, std::uint64_t seed,
                                          std::int64_t stream) {
  std::vector<std::int64_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  Random random(mix_bits(seed) + stream);
  for (std::int64_t i = count - 1; i > 0; --i) std::swap(order[i], order[random.below(i + 1)]);
  return order;
}

// Epochs use the streams from 0 up.
inline constexpr std::int64_t kPackingStream = -1;
inline constexpr std::int64_t kHeldOutStream = -2;

}  // namespace kbit::train
