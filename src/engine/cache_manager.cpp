#include "engine/cache_manager.h"

#include <algorithm>
#include <span>
#include <utility>

#include "base/arithmetic.h"
#include "base/error.h"

namespace kbit {
namespace {

std::span<const TokenId> block_tokens(const Sequence& sequence, int block) {
  return std::span(sequence.tokens)
      .subspan(static_cast<size_t>(block) * kKvBlockTokens, kKvBlockTokens);
}

/// The sizes of the prefix cache's groups, of which the slots are the last.
std::vector<int> prefix_group_sizes(const StateGroups& groups, const CacheSize& size) {
  std::vector<int> sizes = size.kv_blocks;
  if (groups.slot_floats > 0) sizes.push_back(size.state_slots);
  return sizes;
}

double usage_of(const BlockPool& pool) {
  return static_cast<double>(pool.size() - pool.available()) / pool.size();
}

}  // namespace

CacheManager::CacheManager(const StateGroups& groups, const CacheSize& size,
                           std::optional<int> switch_length)
    : lookbacks_(groups.lookbacks),
      switch_length_(switch_length),
      prefixes_(prefix_group_sizes(groups, size)) {
  KBIT_CHECK(std::ssize(size.kv_blocks) == groups.size());
  // Growing the vector could copy the pools, whose blocks point into their own lists.
  pools_.reserve(size.kv_blocks.size());
  for (const int blocks : size.kv_blocks) pools_.emplace_back(blocks);
  if (groups.slot_floats > 0) slots_.emplace(size.state_slots, prefixes_, groups.size());
}

int CacheManager::match_prefix(Sequence& sequence) {
  KBIT_CHECK(sequence.computed == 0 && sequence.length() > 0);
  PrefixCursor& prefix = sequence.prefix;
  prefix = {.root = root_of(sequence), .prompt = sequence.length() / kKvBlockTokens};
  const int limit = sequence.uses_prefix_cache ? (sequence.length() - 1) / kKvBlockTokens : 0;
  // A hit must have at least this many blocks, for every missing block to be behind its window.
  int shortest = 0;
  for (PrefixCache::Node* node = nullptr; prefix.shared < limit;) {
    node = prefixes_.find(prefix.root, node, block_tokens(sequence, prefix.shared));
    if (node == nullptr) break;
    ++prefix.shared;
    for (int group = 0; group < groups(); ++group) {
      if (node->blocks[group] == kNoBlock)
        shortest = std::max(shortest, prefix.shared + lookbacks_[group]);
    }
    if (prefix.shared < shortest || (slots_ && !slots_->has_snapshot(*node))) continue;
    prefix.node = node;
    prefix.published = prefix.hit = prefix.shared;
  }

  PrefixCache::pin(prefix.node);
  sequence.computed = prefix.hit * kKvBlockTokens;
  sequence.block_tables.resize(groups());
  for (int group = 0; group < groups(); ++group) {
    std::vector<BlockId>& table = sequence.block_tables[group];
    table.assign(prefix.hit, kNoBlock);
    const PrefixCache::Node* node = prefix.node;
    for (int block = prefix.hit - 1; block >= first_held(group, sequence.computed); --block) {
      table[block] = node->blocks[group];
      pools_[group].acquire(table[block]);
      node = node->parent;
    }
  }
  if (slots_) slots_->start(sequence);
  return sequence.computed;
}

bool CacheManager::reserve(Sequence& sequence, int tokens) {
  const std::int64_t blocks = divide_up(sequence.computed + tokens, kKvBlockTokens);
  for (int group = 0; group < groups(); ++group) {
    if (blocks - std::ssize(sequence.block_tables[group]) > pools_[group].available()) return false;
  }
  if (slots_) {
    if (!slots_->can_reserve(sequence)) return false;
    slots_->reserve(sequence, tokens);
  }
  for (int group = 0; group < groups(); ++group) {
    for (std::vector<BlockId>& table = sequence.block_tables[group]; std::ssize(table) < blocks;) {
      table.push_back(pools_[group].allocate());
      prefixes_.evict(group, table.back());
    }
  }
  return true;
}

void CacheManager::commit(Sequence& sequence, int accepted) {
  // Rejected keys and values need no undoing, since later tokens overwrite them.
  const int before = std::exchange(sequence.computed, sequence.computed + accepted);
  // Publishing allocates, so the blocks of generated tokens wait for `release`.
  publish(sequence, std::min(sequence.computed / kKvBlockTokens, sequence.prefix.prompt));
  if (slots_) slots_->commit(sequence);
  for (int group = 0; group < groups(); ++group) {
    const int end = first_held(group, sequence.computed);
    for (int block = first_held(group, before); block < end; ++block) {
      const BlockId id = std::exchange(sequence.block_tables[group][block], kNoBlock);
      pools_[group].release(
          id, prefixes_.contains(group, id) && is_worth_keeping(sequence.prefix, group, block));
    }
  }
}

void CacheManager::release(Sequence& sequence) {
  publish(sequence, sequence.computed / kKvBlockTokens);
  if (slots_) slots_->release(sequence);
  for (int group = 0; group < std::ssize(sequence.block_tables); ++group) {
    // The last block goes first, so that a prefix is evicted after its continuations.
    std::vector<BlockId>& table = sequence.block_tables[group];
    for (; !table.empty() && table.back() != kNoBlock; table.pop_back())
      pools_[group].release(table.back(), prefixes_.contains(group, table.back()));
    table.clear();
  }
  prefixes_.unpin(std::exchange(sequence.prefix, {}).node);
  sequence.computed = 0;
}

bool CacheManager::can_hold(int length, int chunk) const {
  for (int group = 0; group < groups(); ++group) {
    if (peak_kv_blocks(lookbacks_[group], length, chunk) > pools_[group].size()) return false;
  }
  return true;
}

bool CacheManager::can_prefill(const Sequence& sequence, int chunk) const {
  for (int group = 0; group < groups(); ++group) {
    const int first = first_held(group, sequence.computed);
    const int peak =
        peak_kv_blocks(lookbacks_[group], sequence.length() - first * kKvBlockTokens, chunk);
    if (first + peak - std::ssize(sequence.block_tables[group]) > pools_[group].available())
      return false;
  }
  return !slots_ || slots_->can_reserve(sequence);
}

bool CacheManager::is_stale(const Sequence& sequence) const {
  return sequence.prefix.root != root_of(sequence);
}

int CacheManager::max_draft_tokens(const Sequence& sequence, int sequences) const {
  // With its draft, a sequence needs at most one new block in each group.
  int longest = kKvBlockTokens - 1;
  const auto is_short = [&](const BlockPool& pool) { return pool.available() < sequences; };
  if (std::ranges::any_of(pools_, is_short)) return 0;
  if (slots_) longest = std::min(longest, slots_->max_draft_tokens(sequences));
  // A draft that crossed the switch length would change the states of the tokens before it.
  if (!switch_length_ || sequence.length() > *switch_length_) return longest;
  return std::min(longest, *switch_length_ - sequence.length());
}

double CacheManager::usage() const {
  double fullest = slots_ ? usage_of(slots_->pool()) : 0;
  for (const BlockPool& pool : pools_) fullest = std::max(fullest, usage_of(pool));
  return fullest;
}

PrefixRoot CacheManager::root_of(const Sequence& sequence) const {
  return {sequence.adapter, sequence.cache_scope,
          switch_length_ && sequence.length() > *switch_length_};
}

int CacheManager::first_held(int group, int computed) const {
  // Counting from the start of the current block keeps that point restorable as a prefix.
  return std::max(0, computed / kKvBlockTokens - lookbacks_[group]);
}

void CacheManager::publish(Sequence& sequence, int end) {
  if (!sequence.uses_prefix_cache) return;
  PrefixCursor& prefix = sequence.prefix;
  for (int& block = prefix.published; block < end; ++block) {
    prefix.node = prefixes_.extend(prefix.root, prefix.node, block_tokens(sequence, block));
    for (int group = 0; group < groups(); ++group) {
      const BlockId id = sequence.block_tables[group][block];
      if (id != kNoBlock) prefixes_.insert(*prefix.node, group, id);
    }
  }
}

bool CacheManager::is_worth_keeping(const PrefixCursor& prefix, int group, int block) const {
  // Keeping every block would make resident memory grow with the sequence. Those that stay were a
  // hit, or serve one in the prompt's tail, or where this prompt branched off an earlier one.
  const int last_served = block + lookbacks_[group];
  return block < prefix.hit || last_served >= prefix.prompt - kPromptTailTokens / kKvBlockTokens ||
         (block < prefix.shared && last_served >= prefix.shared);
}

}  // namespace kbit
