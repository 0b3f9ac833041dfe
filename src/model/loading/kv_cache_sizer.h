#pragma once

#include <cstdint>
#include <vector>

#include "nn/decoder_cache.h"

namespace kbit {

/// Sizes the block pools of a KV cache, and the slots of the recurrent states beside it.
class KvCacheSizer {
 public:
  /// No pool has more blocks.
  static constexpr int kMaxBlocks = 1 << 20;

  /// `batch_tokens` is the most tokens in a forward pass, and `max_slots` the most slots of use.
  KvCacheSizer(const Backend& backend, const DecoderSpec& spec, CacheFormat format,
               int batch_tokens, int max_slots);

  std::uint64_t bytes(const CacheSize& size) const;
  /// The bytes of one block in every group. 0 if the model has no attention layer.
  std::uint64_t block_bytes() const;
  /// 0 if the model has no recurrent layer.
  std::uint64_t slot_bytes() const { return slot_bytes_; }
  /// What a context of so many tokens needs: the KV blocks of one sequence, its slot, and some
  /// slots for snapshots if it is long. A sliding-window group stops growing once it holds its
  /// window, and a chunk or the tail of a prompt.
  CacheSize minimum(int context) const;
  /// The longest context up to `context` that fits in `room`, if each block of its tokens takes
  /// `other_bytes` outside the cache.
  int fitting_context(int context, std::uint64_t room, std::uint64_t other_bytes = 0) const;
  /// Starts from the minimum for `context`, and grows while it fits in `room`: first the slots, up
  /// to `slot_room` bytes, and then the smallest pools. No pool grows past `max_blocks`, or past
  /// what so many `sequences` can use.
  CacheSize fill(int context, std::uint64_t room, std::uint64_t slot_room,
                 std::uint64_t max_blocks = kMaxBlocks, int sequences = kMaxBlocks) const;

 private:
  /// Each pool is as near to `blocks` as the bounds of `fill` allow.
  std::vector<int> pools(int context, int blocks, int sequences) const;

  std::vector<int> lookbacks_;
  std::vector<std::uint64_t> group_bytes_;
  std::uint64_t slot_bytes_;
  int chunk_;
  int max_slots_;
};

}  // namespace kbit
