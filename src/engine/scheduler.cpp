#include "engine/scheduler.h"

#include <algorithm>

#include "base/arithmetic.h"
#include "base/error.h"

namespace kbit {
namespace {

std::span<const TokenId> block_tokens(const Sequence& sequence, int block) {
  return std::span(sequence.tokens)
      .subspan(static_cast<size_t>(block) * kKvBlockTokens, kKvBlockTokens);
}

std::int64_t blocks_lacking(const Sequence& sequence, int more_tokens) {
  return divide_up(sequence.computed + more_tokens, kKvBlockTokens) -
         std::ssize(sequence.block_table);
}

}  // namespace

Scheduler::Scheduler(const SchedulerLimits& limits, std::optional<int> switch_length)
    : limits_(limits), switch_length_(switch_length), pool_(limits.kv_blocks) {}

PrefixId Scheduler::root_of(const Sequence& sequence) const {
  return empty_prefix(sequence.adapter, sequence.cache_scope,
                      switch_length_ && std::ssize(sequence.tokens) > *switch_length_);
}

void Scheduler::add(Sequence& sequence) {
  KBIT_CHECK(sequence.remaining() > 0 &&
             blocks_lacking(sequence, sequence.remaining()) <= limits_.kv_blocks);
  sequence.prefix = sequence.root = root_of(sequence);
  waiting_.push_back(&sequence);
}

void Scheduler::remove(Sequence& sequence) {
  vacate(sequence);
  std::erase(running_, &sequence);
  std::erase(waiting_, &sequence);
}

std::span<const Chunk> Scheduler::plan() {
  batch_.clear();
  int budget = limits_.batch_tokens;
  for (size_t i = 0; budget > 0; ++i) {
    if (i == running_.size()) {
      if (waiting_.empty() || std::ssize(running_) == limits_.batch_sequences) break;
      if (!admit(*waiting_.front())) break;
      running_.push_back(waiting_.front());
      waiting_.pop_front();
    }
    Sequence& sequence = *running_[i];
    if (sequence.root != root_of(sequence)) vacate(sequence);
    const int tokens = std::min(sequence.remaining(), budget);
    if (!grow(sequence, tokens)) break;
    const auto adapter_of = [](const Chunk& chunk) { return chunk.sequence->adapter; };
    batch_.insert(std::ranges::upper_bound(batch_, sequence.adapter, {}, adapter_of),
                  {&sequence, tokens});
    budget -= tokens;
  }
  return batch_;
}

void Scheduler::commit() {
  for (const auto& [sequence, tokens] : batch_) {
    const int known = tokens - sequence->draft_tokens;
    sequence->computed += known;
    // Publishing allocates, so generated blocks wait until the sequence leaves.
    if (known > 1) publish(*sequence);
  }
}

bool Scheduler::has_room_for(std::uint64_t adapter) const {
  if (adapter == 0 || limits_.adapters == 0) return true;
  int others = 0;
  for (auto at = running_.begin(); at != running_.end(); ++at) {
    const std::uint64_t own = (*at)->adapter;
    if (own == adapter) return true;
    if (own != 0 && std::ranges::find(running_, own, &Sequence::adapter) == at) ++others;
  }
  return others < limits_.adapters;
}

bool Scheduler::admit(Sequence& sequence) {
  if (!has_room_for(sequence.adapter)) return false;
  // At least the last token is computed, for its hidden state.
  while (sequence.uses_prefix_cache && sequence.remaining() > kKvBlockTokens) {
    const auto found = pool_.share(sequence.prefix, block_tokens(sequence, sequence.published));
    if (!found) break;
    sequence.block_table.push_back(found->first);
    sequence.prefix = found->second;
    sequence.computed = ++sequence.published * kKvBlockTokens;
  }
  // Starting a prompt that cannot be finished would be wasted work.
  if (blocks_lacking(sequence, sequence.remaining()) > pool_.available()) {
    vacate(sequence);
    return false;
  }
  if (sequence.cached < 0) sequence.cached = sequence.computed;
  return true;
}

bool Scheduler::grow(Sequence& sequence, int tokens) {
  while (blocks_lacking(sequence, tokens) > pool_.available()) {
    Sequence* youngest = running_.back();
    running_.pop_back();
    vacate(*youngest);
    waiting_.push_front(youngest);
    ++preemptions_;
    if (youngest == &sequence) return false;
  }
  while (blocks_lacking(sequence, tokens) > 0) sequence.block_table.push_back(pool_.allocate());
  return true;
}

void Scheduler::publish(Sequence& sequence) {
  if (!sequence.uses_prefix_cache) return;
  for (int& block = sequence.published; block < sequence.computed / kKvBlockTokens; ++block) {
    sequence.prefix =
        pool_.publish(sequence.block_table[block], sequence.prefix, block_tokens(sequence, block));
  }
}

void Scheduler::vacate(Sequence& sequence) {
  publish(sequence);
  // From the end, so that a prefix outlasts its continuations.
  for (; !sequence.block_table.empty(); sequence.block_table.pop_back())
    pool_.release(sequence.block_table.back());
  sequence.computed = 0;
  sequence.published = 0;
  sequence.prefix = sequence.root = root_of(sequence);
}

}  // namespace kbit
