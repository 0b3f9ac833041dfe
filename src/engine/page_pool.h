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

using PageId = std::int32_t;

/// Names all the tokens of a sequence up to the end of some page. A number is never used twice.
using PrefixId = std::uint64_t;

/// What sequences start from. They share pages only if they have the same adapter and cache scope,
/// and are on the same side of their model's switch length.
constexpr PrefixId empty_prefix(std::uint64_t adapter = 0, std::uint64_t scope = 0,
                                bool is_long = false) {
  return PrefixId{1} << 63 | (adapter ^ mix_bits(scope)) << 1 | (is_long ? 1 : 0);
}

/// Hands out the ids of cache pages. A published page can be found again by its tokens, and shared,
/// until its room is needed.
class PagePool {
 public:
  explicit PagePool(int pages);

  /// Pages that no sequence holds.
  int available() const { return static_cast<int>(idle_.size()); }

  /// Takes an idle page: a published one only if there is no other, and then the longest idle.
  PageId allocate();
  void release(PageId id);

  /// Announces that page `id` holds `tokens`, following `parent`. Returns the prefix that they
  /// make.
  PrefixId publish(PageId id, PrefixId parent, std::span<const TokenId> tokens);
  /// Takes a share of the page that holds `tokens` following `parent`, if there is one.
  std::optional<std::pair<PageId, PrefixId>> share(PrefixId parent,
                                                   std::span<const TokenId> tokens);

 private:
  using Key = std::pair<PrefixId, std::array<TokenId, kPageTokens>>;
  using Index = std::map<Key, std::pair<PageId, PrefixId>>;

  struct Page {
    int holders = 0;
    /// In `idle_` or in `held_`. Moving it between them allocates nothing.
    std::list<PageId>::iterator place;
    std::optional<Index::iterator> entry;
  };

  static Key key_of(PrefixId parent, std::span<const TokenId> tokens);
  void hold(PageId id);

  std::vector<Page> pages_;
  std::list<PageId> idle_;
  std::list<PageId> held_;
  Index index_;
  PrefixId last_prefix_ = 0;
};

}  // namespace kbit
