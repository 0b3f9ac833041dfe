#pragma once

#include <array>
#include <compare>
#include <cstdint>
#include <map>
#include <span>
#include <vector>

#include "backend/attention.h"
#include "engine/block_pool.h"
#include "kbit/tokenizer.h"

namespace kbit {

/// What decides a sequence's keys and values, or who may see them, besides its tokens. Sequences
/// share prefixes only if they have the same root.
struct PrefixRoot {
  std::uint64_t adapter = 0;
  std::uint64_t scope = 0;
  /// Whether the sequence is longer than the model's switch length.
  bool is_long = false;

  auto operator<=>(const PrefixRoot&) const = default;
};

/// A trie of token prefixes, with a node for each full KV block. A node names the block of each
/// group that holds its tokens, if one still does. The slots of recurrent states count as one more
/// group, in which a node names the snapshot after its last token. The trie compares tokens, not
/// hashes, so a hit is never a collision.
class PrefixCache {
  struct Key {
    /// The parent's id, or 0 for a first block.
    std::uint64_t parent;
    PrefixRoot root;
    std::array<TokenId, kKvBlockTokens> tokens;

    auto operator<=>(const Key&) const = default;
  };

 public:
  struct Node {
    std::uint64_t id;
    /// Null for a first block.
    Node* parent;
    /// For each group, a block or kNoBlock.
    std::vector<BlockId> blocks;
    const Key* key;
    /// Counts its children, its blocks and the sequences that pin it. At 0 the node is erased.
    int references = 0;
    /// Whether its snapshot lies in an answer, or in a prompt that kept an answer as it was
    /// generated.
    bool follows_answer = false;
  };

  /// `pool_sizes` is the number of blocks in each group.
  explicit PrefixCache(std::span<const int> pool_sizes);

  size_t size() const { return nodes_.size(); }

  /// The child of `parent` for these tokens, or null.
  Node* find(const PrefixRoot& root, const Node* parent, std::span<const TokenId> tokens);
  /// Finds or adds that child, and moves the caller's pin from `parent` to it.
  Node* extend(const PrefixRoot& root, Node* parent, std::span<const TokenId> tokens);
  /// Both accept null.
  static void pin(Node* node);
  void unpin(Node* node);

  /// Records that `block` holds the tokens of a pinned node. It replaces an older copy, which would
  /// be evicted sooner.
  void insert(Node& node, int group, BlockId block);
  bool contains(int group, BlockId block) const { return owners_[group][block] != nullptr; }
  /// Forgets `block`, if it is cached.
  void evict(int group, BlockId block);

 private:
  static Key key_of(const PrefixRoot& root, const Node* parent, std::span<const TokenId> tokens);

  std::map<Key, Node> nodes_;
  /// [group][block]: the node that names the block, or null.
  std::vector<std::vector<Node*>> owners_;
  std::uint64_t last_id_ = 0;
};

}  // namespace kbit
