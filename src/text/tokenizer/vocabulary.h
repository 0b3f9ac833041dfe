#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "kbit/tokenizer.h"

namespace kbit::text {

/// Maps ids to token strings and back, in three flat arrays so that loading allocates little.
class Vocabulary {
 public:
  /// The limit is far above any real vocabulary, yet small enough for tables indexed by id.
  static constexpr TokenId kMaxId = (1 << 22) - 1;

  /// Makes room for `capacity` tokens.
  explicit Vocabulary(size_t capacity = 0);

  /// Returns false, and adds nothing, if the string or the id is taken.
  [[nodiscard]] bool add(std::string_view token, TokenId id);

  std::optional<TokenId> id_of(std::string_view token) const;
  /// Returns the token's string, which is empty if `id` has no token.
  std::string_view spelling(TokenId id) const;
  /// The number of tokens.
  int count() const { return count_; }
  /// One more than the highest id.
  int size() const { return static_cast<int>(entries_.size()); }

 private:
  struct Entry {
    std::uint32_t offset = 0;
    std::uint32_t length = 0;
  };
  struct Slot {
    std::uint32_t hash = 0;
    TokenId id = -1;
  };

  /// Returns the slot that holds `token`, or the free slot where it belongs.
  size_t probe(std::string_view token, std::uint32_t hash) const;

  std::string spellings_;
  std::vector<Entry> entries_;
  std::vector<Slot> slots_;
  int count_ = 0;
};

}  // namespace kbit::text
