#pragma once

#include <deque>
#include <optional>
#include <span>
#include <vector>

#include "engine/block_pool.h"

namespace kbit {

/// What the scheduler knows of a request.
struct Sequence {
  /// The prompt, then what has been generated.
  std::vector<TokenId> tokens;
  /// The last so many are guesses. Whoever checks them adds the right ones to `computed`.
  int draft_tokens = 0;
  /// Whether it may start from blocks that others computed, and leave its own for them.
  bool uses_prefix_cache = true;
  /// Stands for the content of its adapter. 0 is none.
  std::uint64_t adapter = 0;
  /// It shares blocks only with sequences that have the same.
  std::uint64_t cache_scope = 0;

  /// The cache holds this many of the tokens, in `blocks`.
  int computed = 0;
  std::vector<BlockId> block_table;
  /// The first `published` blocks are in the pool's index, and make `prefix`.
  int published = 0;
  PrefixId prefix = empty_prefix();
  /// What `prefix` started from.
  PrefixId root = empty_prefix();
  /// How many tokens it found in the cache when it first started. -1 until then.
  int cached = -1;

  int remaining() const { return static_cast<int>(tokens.size()) - computed; }
};

/// The next `tokens` uncomputed tokens of a sequence.
struct Chunk {
  Sequence* sequence;
  int tokens;
};

struct SchedulerLimits {
  int kv_blocks;
  int batch_tokens;
  int batch_sequences;
  /// The most adapters that run at once. 0 is no limit.
  int adapters = 0;
};

/// Decides what each forward pass computes, first come first served. Long prompts go in chunks
/// beside the sequences that are decoding. When blocks run out, the youngest sequence gives up its
/// own and is computed again later. Works on ids alone.
class Scheduler {
 public:
  /// A sequence that grows past `switch_length` tokens is computed again from its start.
  explicit Scheduler(const SchedulerLimits& limits, std::optional<int> switch_length = {});

  /// `sequence` must stay in place until it is removed, and never outgrow the whole pool.
  void add(Sequence& sequence);
  void remove(Sequence& sequence);
  bool idle() const { return running_.empty() && waiting_.empty(); }
  int available_blocks() const { return pool_.available(); }
  int running() const { return static_cast<int>(running_.size()); }
  int waiting() const { return static_cast<int>(waiting_.size()); }
  /// How often a sequence has had to give up its blocks.
  std::int64_t preemptions() const { return preemptions_; }

  const SchedulerLimits& limits() const { return limits_; }
  /// The next batch, with blocks for all of it. Chunks of one adapter lie together. Valid until the
  /// next call.
  std::span<const Chunk> plan();
  /// Records that the planned batch has been computed.
  void commit();

 private:
  PrefixId root_of(const Sequence& sequence) const;
  bool has_room_for(std::uint64_t adapter) const;
  bool admit(Sequence& sequence);
  /// Gives the youngest sequences' blocks to this one until `tokens` more fit. False if that takes
  /// its own.
  bool grow(Sequence& sequence, int tokens);
  void publish(Sequence& sequence);
  void vacate(Sequence& sequence);

  SchedulerLimits limits_;
  std::optional<int> switch_length_;
  BlockPool pool_;
  /// The oldest first.
  std::vector<Sequence*> running_;
  std::deque<Sequence*> waiting_;
  std::vector<Chunk> batch_;
  std::int64_t preemptions_ = 0;
};

}  // namespace kbit
