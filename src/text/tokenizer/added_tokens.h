// Tokens that are cut out of a text whole, before the rest is split and merged.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "kbit/tokenizer.h"
#include "text/byte_range.h"
#include "text/tokenizer/vocabulary.h"

namespace kbit::text {

struct AddedToken {
  std::string content;
  /// Marks structure: it is dropped when decoding, and untrusted text cannot spell it.
  bool special = false;
  /// Is looked for in the normalized text.
  bool normalized = false;
  /// Does not match next to a letter, a digit or an underscore.
  bool single_word = false;
  /// Swallows the white space on that side.
  bool lstrip = false;
  bool rstrip = false;
  /// Matches only straight after this text.
  std::string only_after;
};

class AddedTokens {
 public:
  /// Numbers tokens as the `tokenizers` library does: one that is known keeps its id and takes the
  /// new flags, and any other gets the next id after the vocabulary. `content` must not be empty.
  TokenId add(AddedToken token, const Vocabulary& vocabulary);
  /// Gives `token` this very id, in place of any other added token.
  void put(AddedToken token, TokenId id);

  std::optional<TokenId> id_of(std::string_view content) const;
  const std::map<TokenId, AddedToken>& by_id() const { return tokens_; }

 private:
  std::map<TokenId, AddedToken> tokens_;
  std::map<std::string, TokenId, std::less<>> ids_;
};

/// Finds added tokens, the leftmost first and of those the longest.
class AddedTokenFinder {
 public:
  void add(std::string_view spelling, TokenId id, const AddedToken& token);

  /// Reports the tokens of `text` and the non-empty ranges between them, in order. No special token
  /// is found where it would overlap one of the sorted `untrusted` ranges.
  void split(std::string_view text, std::span<const ByteRange> untrusted,
             const std::function<void(TokenId)>& on_token,
             const std::function<void(ByteRange)>& on_text) const;

 private:
  struct Entry {
    TokenId id;
    size_t length;
    AddedToken token;
  };
  /// A node of a trie. Children are indices of `nodes_`.
  struct Node {
    std::map<char, std::int32_t> children;
    std::optional<std::int32_t> entry;
  };

  /// The longest token that `text` starts with. A special one must lie in the first `trusted`
  /// bytes.
  const Entry* longest(std::string_view text, size_t trusted) const;

  std::vector<Entry> entries_;
  std::vector<Node> nodes_ = std::vector<Node>(1);
  /// The bytes that some token starts with.
  std::array<bool, 256> starts_{};
};

}  // namespace kbit::text
