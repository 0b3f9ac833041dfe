#pragma once

#include <array>
#include <cstdint>
#include <list>
#include <map>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "backend/attention.h"
#include "base/random.h"
#include "kbit/tokenizer.h"

namespace kbit {

using BlockId = std::int32_t;

/// Names all the tokens of a sequence up to the end of some block. A number is never used twice.
using PrefixId = std::uint64_t;

/// What sequences start from. They share blocks only if they have the same adapter and cache scope,
/// and are on the same side of their model's switch length.
constexpr PrefixId empty_prefix(std::uint64_t adapter = 0, std::uint64_t scope = 0,
                                bool is_long = false) {
  return PrefixId{1} << 63 | (adapter ^ mix_bits(scope)) << 1 | (is_long ? 1 : 0);
}

/// Hands out the ids of cache blocks. A published block can be found again by its tokens, and
/// shared, until its room is needed.
class BlockPool {
 public:
  explicit BlockPool(int blocks);

  /// Pages that no sequence holds.
  int available() const { return static_cast<int>(idle_.size()); }

  /// Takes an idle block: a published one only if there is no other, and then the longest idle.
  BlockId allocate();
  void release(BlockId id);

  /// Announces that block `id` holds `tokens`, following `parent`. Returns the prefix that they
  /// make.
  PrefixId publish(BlockId id, PrefixId parent, std::span<const TokenId> tokens);
  /// Takes a share of the block that holds `tokens` following `parent`, if there is one.
  std::optional<std::pair<BlockId, PrefixId>> share(PrefixId parent,
                                                    std::span<const TokenId> tokens);

 private:
  using Key = std::pair<PrefixId, std::array<TokenId, kKvBlockTokens>>;
  using Index = std::map<Key, std::pair<BlockId, PrefixId>>;

  struct Block {
    int holders = 0;
    /// In `idle_` or in `held_`. Moving it between them allocates nothing.
    std::list<BlockId>::iterator place;
    std::optional<Index::iterator> entry;
  };

  static Key key_of(PrefixId parent, std::span<const TokenId> tokens);
  void hold(BlockId id);

  std::vector<Block> blocks_;
  std::list<BlockId> idle_;
  std::list<BlockId> held_;
  Index index_;
  PrefixId last_prefix_ = 0;
};

}  // namespace kbit
