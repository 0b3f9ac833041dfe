#pragma once

#include <cstdint>
#include <deque>
#include <span>
#include <vector>

#include "engine/cache_manager.h"
#include "engine/sequence.h"

namespace kbit {

/// The next `tokens` uncomputed tokens of a sequence.
struct Chunk {
  Sequence* sequence;
  int tokens;
};

struct SchedulerLimits {
  /// The most tokens and sequences in a forward pass.
  int batch_tokens;
  int batch_sequences;
  /// The most adapters that run at once. 0 is no limit.
  int adapters = 0;
};

/// Continuous batching with chunked prefill, first come first served: each forward pass takes the
/// decoding sequences and as much of the prompts as its token budget allows. When the KV cache is
/// full, the youngest sequence is preempted and later recomputed. It works on ids alone.
class Scheduler {
 public:
  Scheduler(const SchedulerLimits& limits, CacheManager& cache) : limits_(limits), cache_(cache) {}

  /// `sequence` must stay in place until it is removed, and never outgrow the whole KV cache.
  void add(Sequence& sequence);
  void remove(Sequence& sequence);
  /// The next batch, with KV blocks reserved for it. The caller commits each chunk to the cache
  /// manager once it is computed. Chunks of one adapter are adjacent. Valid until the next call.
  std::span<const Chunk> plan();

  bool idle() const { return running_.empty() && waiting_.empty(); }
  int running() const { return static_cast<int>(running_.size()); }
  int waiting() const { return static_cast<int>(waiting_.size()); }
  std::int64_t preemptions() const { return preemptions_; }
  const SchedulerLimits& limits() const { return limits_; }

 private:
  bool has_room_for(std::uint64_t adapter) const;
  bool admit(Sequence& sequence);
  /// Preempts the youngest sequences until `tokens` more fit. False if that preempts this one.
  bool reserve_or_preempt(Sequence& sequence, int tokens);

  SchedulerLimits limits_;
  CacheManager& cache_;
  /// The oldest comes first.
  std::vector<Sequence*> running_;
  std::deque<Sequence*> waiting_;
  std::vector<Chunk> batch_;
  std::int64_t preemptions_ = 0;
};

}  // namespace kbit
