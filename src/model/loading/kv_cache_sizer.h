#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "nn/decoder_cache.h"

namespace kbit {

/// Sizes the block pools of a KV cache. Each list of blocks has a count for each KV group.
class KvCacheSizer {
 public:
  /// No pool has more blocks.
  static constexpr int kMaxBlocks = 1 << 20;

  /// `batch_tokens` is the most tokens in a forward pass.
  KvCacheSizer(const Backend& backend, const DecoderSpec& spec, CacheFormat format,
               int batch_tokens);

  std::uint64_t bytes(std::span<const int> blocks) const;
  /// The bytes of one block in every group.
  std::uint64_t block_bytes() const;
  /// What one sequence of `context` tokens needs. A sliding-window group stops growing once it
  /// holds its window, and a chunk or the tail of a prompt.
  std::uint64_t sequence_bytes(int context) const { return bytes(pools(context, 0, 1)); }
  /// The longest sequence up to `context` that fits in `room`, if each block of its tokens takes
  /// `other_bytes` outside the KV cache.
  int fitting_context(int context, std::uint64_t room, std::uint64_t other_bytes = 0) const;
  /// Starts from the pools for one sequence of `context` tokens, and grows the smallest while they
  /// fit in `room`. None grows past `max_blocks`, or past what so many `sequences` can use.
  std::vector<int> fill(int context, std::uint64_t room, std::uint64_t max_blocks = kMaxBlocks,
                        int sequences = kMaxBlocks) const;

 private:
  /// Each pool is as near to `blocks` as the bounds of `fill` allow.
  std::vector<int> pools(int context, int blocks, int sequences) const;

  std::vector<int> lookbacks_;
  std::vector<std::uint64_t> group_bytes_;
  int chunk_;
};

}  // namespace kbit
