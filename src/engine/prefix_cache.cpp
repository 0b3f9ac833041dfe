#include "engine/prefix_cache.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace kbit {

PrefixCache::PrefixCache(std::span<const int> pool_sizes) {
  for (const int blocks : pool_sizes) owners_.emplace_back(blocks);
}

PrefixCache::Key PrefixCache::key_of(const PrefixRoot& root, const Node* parent,
                                     std::span<const TokenId> tokens) {
  KBIT_CHECK(tokens.size() == kKvBlockTokens);
  Key key{parent != nullptr ? parent->id : 0, root, {}};
  std::ranges::copy(tokens, key.tokens.begin());
  return key;
}

PrefixCache::Node* PrefixCache::find(const PrefixRoot& root, const Node* parent,
                                     std::span<const TokenId> tokens) {
  const auto found = nodes_.find(key_of(root, parent, tokens));
  return found != nodes_.end() ? &found->second : nullptr;
}

PrefixCache::Node* PrefixCache::extend(const PrefixRoot& root, Node* parent,
                                       std::span<const TokenId> tokens) {
  const auto [entry, is_new] = nodes_.try_emplace(key_of(root, parent, tokens));
  Node& node = entry->second;
  if (is_new) {
    node = {++last_id_, parent, std::vector(owners_.size(), kNoBlock), &entry->first};
    pin(parent);
  }
  pin(&node);
  unpin(parent);
  return &node;
}

void PrefixCache::pin(Node* node) {
  if (node != nullptr) ++node->references;
}

void PrefixCache::unpin(Node* node) {
  while (node != nullptr && --node->references == 0) {
    const auto entry = nodes_.find(*node->key);
    node = node->parent;
    nodes_.erase(entry);
  }
}

void PrefixCache::insert(Node& node, int group, BlockId block) {
  if (node.blocks[group] != kNoBlock) evict(group, node.blocks[group]);
  node.blocks[group] = block;
  owners_[group][block] = &node;
  pin(&node);
}

void PrefixCache::evict(int group, BlockId block) {
  Node* node = std::exchange(owners_[group][block], nullptr);
  if (node != nullptr) node->blocks[group] = kNoBlock;
  unpin(node);
}

}  // namespace kbit
