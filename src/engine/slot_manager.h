#pragma once

#include <vector>

#include "engine/block_pool.h"
#include "engine/prefix_cache.h"
#include "engine/sequence.h"

namespace kbit {

/// The part of CacheManager that manages the slots of recurrent states.
///
/// A recurrent state cannot be rewound, so a forward pass saves each state that may be wanted later
/// into a slot of its own: the state after each draft token, and snapshots for the prefix cache.
/// No slot is ever copied. A sequence that starts from a snapshot reads it, and saves elsewhere.
///
/// Snapshots lie at the ends of KV blocks, because attention layers can restore only full blocks.
/// A sequence takes up to three:
///
///   |── shared with earlier prompts ──|── the rest of the prompt ──|─|── the answer ──|─|
///                                   branch                      prompt             latest
///
/// They count as free slots, and are evicted least recently used first.
class SlotManager {
 public:
  /// The prompt snapshot leaves out at least this many of the prompt's last tokens. A chat template
  /// may drop those from the next turn, as it does `<think>`.
  static constexpr int kPromptMarginTokens = 16;

  /// The snapshots are entry `group` of the nodes in `prefixes`.
  SlotManager(int slots, PrefixCache& prefixes, int group);

  bool has_snapshot(const PrefixCache::Node& node) const { return node.blocks[group_] != kNoBlock; }
  /// Starts a sequence from the snapshot of its prefix cache hit, and plans its own snapshots.
  void start(Sequence& sequence);
  bool can_reserve(const Sequence& sequence) const;
  /// Chooses the slots that a forward pass over the next `tokens` saves into.
  void reserve(Sequence& sequence, int tokens);
  /// Goes on from the state after `sequence.computed` tokens. Like `release`, it must follow the
  /// publishing of the sequence's KV blocks.
  void commit(Sequence& sequence);
  void release(Sequence& sequence);

  /// Whether the pass that `other` has reserved publishes a snapshot from which `sequence` could
  /// start later than it does now.
  static bool publishes_for(const Sequence& other, const Sequence& sequence);
  /// The longest draft that each of so many `sequences` can have. Drafts take under half of the
  /// free slots, so that they never evict the newer snapshots.
  int max_draft_tokens(int sequences) const;
  const BlockPool& pool() const { return pool_; }

 private:
  BlockId allocate();
  /// Whether no other sequence reads the sequence's slot.
  bool owns_slot(const Sequence& sequence) const;
  bool is_snapshot(BlockId slot) const;
  /// Moves a free slot to the end of the eviction order, or else to its start.
  void requeue(BlockId slot, bool worth_keeping);
  /// Takes away and returns the sequence's latest snapshot, which may have no slot.
  StateSave take_latest(Sequence& sequence);
  void publish(const Sequence& sequence, const StateSave& snapshot);
  /// Marks the snapshots that a chat's next turn may start from as recently used.
  void refresh(const Sequence& sequence);

  BlockPool pool_;
  PrefixCache& prefixes_;
  int group_;
  /// For each slot, the running sequence whose latest snapshot it holds, or null.
  std::vector<Sequence*> latest_of_;
};

}  // namespace kbit
