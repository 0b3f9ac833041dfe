#include "model/loading/kv_cache_sizer.h"

#include <algorithm>
#include <numeric>
#include <ranges>

#include "base/arithmetic.h"

namespace kbit {
namespace {

/// The largest count up to `limit` that `fits`, by binary search. 0 if none does.
template <class Predicate>
int largest_fitting(int limit, const Predicate& fits) {
  const auto counts = std::views::iota(1, limit + 1);
  return static_cast<int>(std::ranges::partition_point(counts, fits) - counts.begin());
}

}  // namespace

KvCacheSizer::KvCacheSizer(const Backend& backend, const DecoderSpec& spec, CacheFormat format,
                           int batch_tokens)
    : lookbacks_(StateGroups(spec.states()).lookbacks),
      group_bytes_(DecoderCache::block_bytes(backend, spec, format)),
      chunk_(std::max(batch_tokens, kPromptTailTokens)) {}

std::uint64_t KvCacheSizer::bytes(std::span<const int> blocks) const {
  return std::inner_product(blocks.begin(), blocks.end(), group_bytes_.begin(), std::uint64_t{0});
}

std::uint64_t KvCacheSizer::block_bytes() const {
  return std::reduce(group_bytes_.begin(), group_bytes_.end());
}

int KvCacheSizer::fitting_context(int context, std::uint64_t room,
                                  std::uint64_t other_bytes) const {
  return largest_fitting(context, [&](int tokens) {
    return sequence_bytes(tokens) + divide_up(tokens, kKvBlockTokens) * other_bytes <= room;
  });
}

std::vector<int> KvCacheSizer::fill(int context, std::uint64_t room, std::uint64_t max_blocks,
                                    int sequences) const {
  const auto fits = [&](int blocks) { return bytes(pools(context, blocks, sequences)) <= room; };
  const auto limit = static_cast<int>(std::min<std::uint64_t>(max_blocks, kMaxBlocks));
  return pools(context, largest_fitting(limit, fits), sequences);
}

std::vector<int> KvCacheSizer::pools(int context, int blocks, int sequences) const {
  std::vector<int> sizes;
  sizes.reserve(lookbacks_.size());
  for (const int lookback : lookbacks_) {
    const std::int64_t one = peak_kv_blocks(lookback, context, chunk_);
    // The spare room keeps a prompt's tail cached while a long answer slides past it.
    const std::int64_t usable =
        std::min(divide_up(context, kKvBlockTokens) * sequences, one * sequences + one);
    sizes.push_back(static_cast<int>(std::clamp<std::int64_t>(blocks, one, usable)));
  }
  return sizes;
}

}  // namespace kbit
