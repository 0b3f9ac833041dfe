#include "engine/scheduler.h"

#include <algorithm>

#include "base/error.h"

namespace kbit {

void Scheduler::add(Sequence& sequence) {
  KBIT_CHECK(sequence.remaining() > 0 && cache_.can_hold(sequence.length(), limits_.batch_tokens));
  waiting_.push_back(&sequence);
}

void Scheduler::remove(Sequence& sequence) {
  cache_.release(sequence);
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
    if (cache_.is_stale(sequence)) {
      cache_.release(sequence);
      cache_.match_prefix(sequence);
    }
    const int tokens = std::min(sequence.remaining(), budget);
    if (!reserve_or_preempt(sequence, tokens)) break;
    const auto adapter_of = [](const Chunk& chunk) { return chunk.sequence->adapter; };
    batch_.insert(std::ranges::upper_bound(batch_, sequence.adapter, {}, adapter_of),
                  {&sequence, tokens});
    budget -= tokens;
  }
  return batch_;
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
  const int cached = cache_.match_prefix(sequence);
  // Starting a prefill that cannot finish would be wasted work. So would one that a snapshot makes
  // shorter after this step, as when a prompt has several completions.
  const auto publishes = [&](const Sequence* other) {
    return SlotManager::publishes_for(*other, sequence);
  };
  if (!cache_.can_prefill(sequence, limits_.batch_tokens) ||
      std::ranges::any_of(running_, publishes)) {
    cache_.release(sequence);
    return false;
  }
  if (sequence.cached < 0) sequence.cached = cached;
  return true;
}

bool Scheduler::reserve_or_preempt(Sequence& sequence, int tokens) {
  while (!cache_.reserve(sequence, tokens)) {
    Sequence* youngest = running_.back();
    running_.pop_back();
    cache_.release(*youngest);
    waiting_.push_front(youngest);
    ++preemptions_;
    if (youngest == &sequence) return false;
  }
  return true;
}

}  // namespace kbit
