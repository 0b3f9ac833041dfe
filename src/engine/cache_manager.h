#pragma once

#include <optional>
#include <vector>

#include "engine/block_pool.h"
#include "engine/prefix_cache.h"
#include "engine/sequence.h"
#include "engine/slot_manager.h"
#include "nn/state.h"

namespace kbit {

/// Manages the paged KV cache and the recurrent states. It decides which KV blocks and slots each
/// sequence holds, which prefixes can be reused, and which tokens can be undone. It works on ids
/// alone; a DecoderCache holds the values.
///
/// A sequence calls `match_prefix`, then `reserve` before and `commit` after each forward pass, and
/// `release` when it ends or is preempted. Once it only decodes, `reserve` and `commit` allocate no
/// heap memory.
class CacheManager {
 public:
  /// The states of a sequence change once it is longer than `switch_length` (LongRoPE).
  CacheManager(const StateGroups& groups, const CacheSize& size,
               std::optional<int> switch_length = {});
  /// Sequences point into it.
  CacheManager(const CacheManager&) = delete;
  CacheManager& operator=(const CacheManager&) = delete;

  /// Starts a sequence from its longest cached prefix that every layer can restore, and returns
  /// that length. The last token is always left to compute, for its logits.
  int match_prefix(Sequence& sequence);
  /// Allocates blocks and slots for the next `tokens`. False, with nothing changed, if a pool has
  /// too few.
  bool reserve(Sequence& sequence, int tokens);
  /// Keeps the first `accepted` of the tokens that the forward pass computed and undoes the others.
  /// Frees the blocks that have left a sliding window.
  void commit(Sequence& sequence, int accepted);
  /// Frees all of the sequence's blocks and slots. Full blocks and snapshots stay in the prefix
  /// cache until evicted.
  void release(Sequence& sequence);

  /// Whether the empty pools hold a sequence of `length` tokens, computed `chunk` at a time.
  bool can_hold(int length, int chunk) const;
  /// Whether the free blocks and slots suffice for the rest of a started sequence's tokens.
  bool can_prefill(const Sequence& sequence, int chunk) const;
  /// Whether the sequence has outgrown the switch length, and must be released and start again.
  bool is_stale(const Sequence& sequence) const;
  /// How many draft tokens `commit` could undo for this sequence. They cause no preemption, even if
  /// all of so many decoding `sequences` take theirs.
  int max_draft_tokens(const Sequence& sequence, int sequences) const;

  bool has_slots() const { return slots_.has_value(); }
  int groups() const { return static_cast<int>(pools_.size()); }
  /// The fraction of its blocks or slots that sequences hold, in the fullest pool.
  double usage() const;
  const PrefixCache& prefix_cache() const { return prefixes_; }

 private:
  PrefixRoot root_of(const Sequence& sequence) const;
  /// The first block of a group that a sequence with `computed` tokens holds.
  int first_held(int group, int computed) const;
  /// Adds the sequence's blocks before `end` to the prefix cache.
  void publish(Sequence& sequence, int end);
  /// Whether a block that leaves the window is likely to serve a later request.
  bool is_worth_keeping(const PrefixCursor& prefix, int group, int block) const;

  std::vector<int> lookbacks_;
  std::optional<int> switch_length_;
  std::vector<BlockPool> pools_;
  PrefixCache prefixes_;
  /// Absent if the model has no recurrent state.
  std::optional<SlotManager> slots_;
};

}  // namespace kbit
