#include "engine/slot_manager.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace kbit {
namespace {

int last_block_end(int tokens) {
  return std::max(0, tokens) / kKvBlockTokens * kKvBlockTokens;
}

}  // namespace

SlotManager::SlotManager(int slots, PrefixCache& prefixes, int group)
    : pool_(slots), prefixes_(prefixes), group_(group), latest_of_(slots) {
  KBIT_CHECK(slots > 0);
}

void SlotManager::start(Sequence& sequence) {
  RecurrentCursor& cursor = sequence.recurrent;
  // A pass saves at most a block's worth of draft tokens.
  cursor.saves.reserve(kKvBlockTokens);
  const PrefixCache::Node* hit = sequence.prefix.node;
  cursor.follows_answer = hit != nullptr && hit->follows_answer;
  if (hit != nullptr) {
    cursor.slot = hit->blocks[group_];
    pool_.acquire(cursor.slot);
  }
  cursor.prompt = last_block_end(sequence.prompt_length - kPromptMarginTokens);
  // A branch snapshot that saves only one block is not worth a slot.
  const int shared = sequence.prefix.shared * kKvBlockTokens;
  const bool branches = shared > sequence.computed + kKvBlockTokens && shared < cursor.prompt;
  cursor.branch = branches ? shared : 0;
}

bool SlotManager::can_reserve(const Sequence& sequence) const {
  return pool_.available() >= sequence.draft_tokens + (owns_slot(sequence) ? 0 : 1);
}

void SlotManager::reserve(Sequence& sequence, int tokens) {
  RecurrentCursor& cursor = sequence.recurrent;
  KBIT_CHECK(cursor.saves.empty());
  // A latest snapshot is not worth the last free slot, which probably holds a prompt snapshot.
  constexpr int kSlotsForLatest = 2;
  const int spare = pool_.available() - sequence.draft_tokens;
  const bool keeps_snapshot = cursor.slot != kNoSlot && is_snapshot(cursor.slot) &&
                              spare >= (cursor.slot == cursor.latest.slot ? kSlotsForLatest : 1);
  // The state after this many tokens is the first that `commit` may keep.
  const int certain = sequence.computed + tokens - sequence.draft_tokens;
  if (owns_slot(sequence) && !keeps_snapshot) {
    prefixes_.evict(group_, cursor.slot);
    if (cursor.slot == cursor.latest.slot) take_latest(sequence);
    pool_.acquire(cursor.slot);
    cursor.saves.push_back({certain, cursor.slot});
  } else {
    cursor.saves.push_back({certain, allocate()});
  }
  for (int draft = 1; draft <= sequence.draft_tokens; ++draft)
    cursor.saves.push_back({certain + draft, allocate()});
  if (!sequence.uses_prefix_cache) return;

  const auto take_snapshot = [&](int length, int least_available) {
    if (length > sequence.computed && length < certain && pool_.available() >= least_available)
      cursor.saves.push_back({length, allocate()});
  };
  take_snapshot(cursor.prompt, 1);
  take_snapshot(cursor.branch, 1);
  if (const int latest = last_block_end(certain); !cursor.is_planned(latest))
    take_snapshot(latest, kSlotsForLatest);
  std::ranges::sort(cursor.saves, {}, &StateSave::length);
}

void SlotManager::commit(Sequence& sequence) {
  RecurrentCursor& cursor = sequence.recurrent;
  if (const BlockId before = std::exchange(cursor.slot, kNoSlot); before != kNoSlot)
    pool_.release(before, is_snapshot(before));
  for (const StateSave& save : cursor.saves) {
    const bool is_kept = sequence.uses_prefix_cache && save.length <= sequence.computed &&
                         save.length % kKvBlockTokens == 0;
    if (is_kept) {
      if (const BlockId older = take_latest(sequence).slot; older != kNoSlot) requeue(older, false);
      if (cursor.is_planned(save.length)) {
        publish(sequence, save);
      } else {
        cursor.latest = save;
        latest_of_[save.slot] = &sequence;
      }
    }
    if (save.length == sequence.computed) {
      cursor.slot = save.slot;
    } else {
      pool_.release(save.slot, is_kept);
    }
  }
  cursor.saves.clear();
  KBIT_CHECK(cursor.slot != kNoSlot);
}

void SlotManager::release(Sequence& sequence) {
  RecurrentCursor& cursor = sequence.recurrent;
  // An interrupted forward pass may have written only some layers of these slots.
  for (const StateSave& save : cursor.saves) pool_.release(save.slot, false);
  cursor.saves.clear();
  if (const BlockId slot = std::exchange(cursor.slot, kNoSlot); slot != kNoSlot)
    pool_.release(slot, is_snapshot(slot));
  refresh(sequence);
  if (const StateSave latest = take_latest(sequence); latest.slot != kNoSlot) {
    publish(sequence, latest);
    requeue(latest.slot, true);
  }
}

bool SlotManager::publishes_for(const Sequence& other, const Sequence& sequence) {
  if (!other.uses_prefix_cache || !sequence.uses_prefix_cache ||
      other.prefix.root != sequence.prefix.root)
    return false;
  return std::ranges::any_of(other.recurrent.saves, [&](const StateSave& save) {
    return other.recurrent.is_planned(save.length) && save.length > sequence.computed &&
           save.length < sequence.length() &&
           std::equal(other.tokens.begin(), other.tokens.begin() + save.length,
                      sequence.tokens.begin());
  });
}

int SlotManager::max_draft_tokens(int sequences) const {
  return std::max(0, pool_.available() / sequences / 2 - 1);
}

BlockId SlotManager::allocate() {
  const BlockId slot = pool_.allocate();
  prefixes_.evict(group_, slot);
  if (latest_of_[slot] != nullptr) take_latest(*latest_of_[slot]);
  return slot;
}

bool SlotManager::owns_slot(const Sequence& sequence) const {
  return sequence.recurrent.slot != kNoSlot && pool_.references(sequence.recurrent.slot) == 1;
}

bool SlotManager::is_snapshot(BlockId slot) const {
  return prefixes_.contains(group_, slot) || latest_of_[slot] != nullptr;
}

void SlotManager::requeue(BlockId slot, bool worth_keeping) {
  pool_.acquire(slot);
  pool_.release(slot, worth_keeping);
}

StateSave SlotManager::take_latest(Sequence& sequence) {
  const StateSave latest = std::exchange(sequence.recurrent.latest, {});
  if (latest.slot != kNoSlot) latest_of_[latest.slot] = nullptr;
  return latest;
}

void SlotManager::publish(const Sequence& sequence, const StateSave& snapshot) {
  PrefixCache::Node* node = sequence.prefix.node;
  for (int block = sequence.prefix.published; block > snapshot.length / kKvBlockTokens; --block)
    node = node->parent;
  const BlockId replaced = node->blocks[group_];
  prefixes_.insert(*node, group_, snapshot.slot);
  if (replaced != kNoBlock) requeue(replaced, false);
  const RecurrentCursor& cursor = sequence.recurrent;
  node->follows_answer = cursor.follows_answer || snapshot.length > cursor.prompt;
}

void SlotManager::refresh(const Sequence& sequence) {
  // A template may keep the reasoning during a run of tool calls, and drop all of it at the next
  // user message. That prompt starts from the last snapshot that follows no answer.
  bool is_nearest = true;
  for (const PrefixCache::Node* node = sequence.prefix.node; node != nullptr; node = node->parent) {
    if (!has_snapshot(*node)) continue;
    if (std::exchange(is_nearest, false) || !node->follows_answer)
      requeue(node->blocks[group_], true);
    if (!node->follows_answer) break;
  }
}

}  // namespace kbit
