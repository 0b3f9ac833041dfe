#include "nn/sharding.h"

#include <algorithm>

#include "base/arithmetic.h"

namespace kbit {
namespace {

/// Splits `total` items into `parts` runs, of which the first ones take the remainder.
Range part_of(std::int64_t total, std::int64_t index, std::int64_t parts) {
  const std::int64_t rest = total % parts;
  return {total / parts * index + std::min(index, rest), total / parts + (index < rest ? 1 : 0)};
}

Range aligned_part_of(std::int64_t total, int rank, int ranks) {
  std::int64_t unit = 64;
  while (unit > 1 && divide_up(total, unit) < ranks) unit /= 2;
  const Range units = part_of(divide_up(total, unit), rank, ranks);
  return {units.first * unit, std::min(total, units.end() * unit) - units.first * unit};
}

Range heads_of_rank(int heads, int groups, int rank, int ranks) {
  const int group_heads = heads / groups;
  if (ranks <= groups) {
    const Range own = part_of(groups, rank, ranks);
    return {own.first * group_heads, own.count * group_heads};
  }
  // The last groups get the extra ranks, so that rank 0 has a largest shard.
  for (int group = 0, first_rank = 0;; ++group) {
    const auto holders = static_cast<int>(part_of(ranks, groups - 1 - group, groups).count);
    if (rank < first_rank + holders) {
      if (group_heads == 1) return {group, 1};
      const Range own = part_of(group_heads, rank - first_rank, holders);
      return {group * group_heads + own.first, own.count};
    }
    first_rank += holders;
  }
}

}  // namespace

Range Partition::range(int rank, int ranks) const {
  if (heads == 0) {
    const Range channels = aligned_part_of(size / channel_size, rank, ranks);
    return {channels.first * channel_size, channels.count * channel_size};
  }
  const Range own = heads_of_rank(heads, groups, rank, ranks);
  const std::int64_t head_dim = size / heads;
  return {own.first * head_dim, own.count * head_dim};
}

std::int64_t total_count(std::span<const Range> ranges) {
  std::int64_t total = 0;
  for (const Range& range : ranges) total += range.count;
  return total;
}

std::int64_t Sharding::size() const {
  std::int64_t total = 0;
  for (const Partition& section : sections) total += section.size;
  return total;
}

std::vector<Range> Sharding::ranges(int rank, int ranks) const {
  std::vector<Range> own;
  own.reserve(sections.size());
  std::int64_t start = 0;
  for (const Partition& section : sections) {
    own.push_back(section.range(rank, ranks));
    own.back().first += start;
    start += section.size;
  }
  return own;
}

}  // namespace kbit
