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
                           int batch_tokens, int max_slots)
    : lookbacks_(StateGroups(spec.states()).lookbacks),
      group_bytes_(DecoderCache::block_bytes(backend, spec, format)),
      slot_bytes_(StateGroups(spec.states()).slot_floats * sizeof(float)),
      chunk_(std::max(batch_tokens, kPromptTailTokens)),
      max_slots_(max_slots) {}

std::uint64_t KvCacheSizer::bytes(const CacheSize& size) const {
  return std::inner_product(size.kv_blocks.begin(), size.kv_blocks.end(), group_bytes_.begin(),
                            size.state_slots * slot_bytes_);
}

std::uint64_t KvCacheSizer::block_bytes() const {
  return std::reduce(group_bytes_.begin(), group_bytes_.end());
}

CacheSize KvCacheSizer::minimum(int context) const {
  CacheSize size(pools(context, 0, 1));
  if (slot_bytes_ == 0) return size;
  // A chat needs four snapshots, which matter less the shorter it is. Beyond those, the slots get a
  // quarter of the cache, so that a context that was cut to fit still leaves room for a batch.
  constexpr int kChatSnapshots = 4;
  constexpr int kTokensPerSnapshot = 1024;
  const std::uint64_t for_chat = 1 + std::min(kChatSnapshots, context / kTokensPerSnapshot);
  const std::uint64_t for_batch = bytes(size) / 3 / slot_bytes_;
  size.state_slots =
      static_cast<int>(std::min<std::uint64_t>(max_slots_, std::max(for_chat, for_batch)));
  return size;
}

int KvCacheSizer::fitting_context(int context, std::uint64_t room,
                                  std::uint64_t other_bytes) const {
  return largest_fitting(context, [&](int tokens) {
    return bytes(minimum(tokens)) + divide_up(tokens, kKvBlockTokens) * other_bytes <= room;
  });
}

CacheSize KvCacheSizer::fill(int context, std::uint64_t room, std::uint64_t slot_room,
                             std::uint64_t max_blocks, int sequences) const {
  const CacheSize least = minimum(context);
  const auto slots_fit = [&](int count) {
    return count * slot_bytes_ <= slot_room && bytes({least.kv_blocks, count}) <= room;
  };
  const int slots =
      slot_bytes_ == 0 ? 0 : std::max(least.state_slots, largest_fitting(max_slots_, slots_fit));
  const auto fits = [&](int blocks) {
    return bytes({pools(context, blocks, sequences), slots}) <= room;
  };
  const auto limit = static_cast<int>(std::min<std::uint64_t>(max_blocks, kMaxBlocks));
  return {pools(context, largest_fitting(limit, fits), sequences), slots};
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
