#pragma once

#include <cstdint>
#include <vector>

#include "engine/prefix_cache.h"
#include "kbit/tokenizer.h"
#include "nn/batch.h"

namespace kbit {

/// Where a running sequence stands in the prefix cache. All counts are of KV blocks.
struct PrefixCursor {
  PrefixRoot root;
  /// The first `published` blocks are in the trie, and the last of them is this pinned node.
  PrefixCache::Node* node = nullptr;
  int published = 0;
  /// When the sequence started, so many blocks were a cache hit, so many had the tokens of an
  /// earlier sequence, and so many were full.
  int hit = 0;
  int shared = 0;
  int prompt = 0;
};

/// The slots and snapshots of a running sequence's recurrent states. See SlotManager.
struct RecurrentCursor {
  /// Holds the state after the computed tokens. It is kNoSlot while there are none.
  std::int32_t slot = kNoSlot;
  /// What the next forward pass saves, in order. It is empty except from `reserve` to `commit`.
  std::vector<StateSave> saves;
  /// The lengths at which snapshots go into the prefix cache at once. 0 is none.
  int branch = 0;
  int prompt = 0;
  /// The newest other snapshot, unless it was evicted. Publishing allocates, so it waits for
  /// `release`.
  StateSave latest;
  /// As PrefixCache::Node::follows_answer, for the snapshot that the sequence started from.
  bool follows_answer = false;

  bool is_planned(int length) const { return length == branch || length == prompt; }
};

/// What the scheduler and the cache manager know of a request.
struct Sequence {
  /// The prompt, then the generated tokens.
  std::vector<TokenId> tokens;
  int prompt_length = 0;
  /// So many of the last `tokens` are draft tokens, which the next forward pass verifies.
  int draft_tokens = 0;
  /// Whether it reads and writes the prefix cache.
  bool uses_prefix_cache = true;
  /// Identifies the values of its adapter. 0 is the base model.
  std::uint64_t adapter = 0;
  /// It shares prefixes only with sequences of the same scope.
  std::uint64_t cache_scope = 0;
  /// How many tokens were a prefix cache hit when it was first admitted. -1 until then.
  int cached = -1;

  // Only the CacheManager changes the rest.

  /// How many of the tokens have been through the model.
  int computed = 0;
  /// A block table for each KV group. Entries behind a sliding window are kNoBlock.
  std::vector<std::vector<BlockId>> block_tables;
  PrefixCursor prefix;
  RecurrentCursor recurrent;

  int length() const { return static_cast<int>(tokens.size()); }
  int remaining() const { return length() - computed; }
};

}  // namespace kbit
