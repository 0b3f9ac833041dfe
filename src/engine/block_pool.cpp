#include "engine/block_pool.h"

#include <algorithm>

#include "base/error.h"

namespace kbit {

BlockPool::BlockPool(int blocks) : blocks_(blocks) {
  for (BlockId id = 0; id < blocks; ++id) blocks_[id].place = idle_.insert(idle_.end(), id);
}

BlockPool::Key BlockPool::key_of(PrefixId parent, std::span<const TokenId> tokens) {
  KBIT_CHECK(tokens.size() == kKvBlockTokens);
  Key key{parent, {}};
  std::ranges::copy(tokens, key.second.begin());
  return key;
}

void BlockPool::hold(BlockId id) {
  if (blocks_[id].holders++ == 0) held_.splice(held_.end(), idle_, blocks_[id].place);
}

BlockId BlockPool::allocate() {
  KBIT_CHECK(!idle_.empty());
  const BlockId id = idle_.front();
  if (const auto entry = std::exchange(blocks_[id].entry, std::nullopt)) index_.erase(*entry);
  hold(id);
  return id;
}

void BlockPool::release(BlockId id) {
  Block& block = blocks_[id];
  KBIT_CHECK(block.holders > 0);
  if (--block.holders == 0)
    idle_.splice(block.entry ? idle_.end() : idle_.begin(), held_, block.place);
}

PrefixId BlockPool::publish(BlockId id, PrefixId parent, std::span<const TokenId> tokens) {
  const auto [entry, is_new] = index_.try_emplace(key_of(parent, tokens), id, ++last_prefix_);
  if (is_new) blocks_[id].entry = entry;
  return entry->second.second;
}

std::optional<std::pair<BlockId, PrefixId>> BlockPool::share(PrefixId parent,
                                                             std::span<const TokenId> tokens) {
  const auto found = index_.find(key_of(parent, tokens));
  if (found == index_.end()) return std::nullopt;
  hold(found->second.first);
  return found->second;
}

}  // namespace kbit
