// Added tokens are matched whole in a text, before the rest is pre-tokenized and merged.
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
  /// A special token can be skipped when detokenizing, and is never matched in untrusted text.
  bool special = false;
  /// Whether the token is matched in the normalized text, rather than the raw text.
  bool normalized = false;
  /// Whether the token must not touch a letter, a digit or an underscore.
  bool single_word = false;
  /// Whether the token absorbs the white space on its left, and on its right.
  bool lstrip = false;
  bool rstrip = false;
  /// If not empty, the token matches only directly after this text.
  std::string only_after;
};

class AddedTokens {
 public:
  /// Numbers tokens as the `tokenizers` library does: one that is known keeps its id and takes the
  /// new flags, and any other gets the next id after the vocabulary. `content` must not be empty.
  TokenId add(AddedToken token, const Vocabulary& vocabulary);
  /// Gives `token` exactly this id, replacing any other added token that has it.
  void put(AddedToken token, TokenId id);

  std::optional<TokenId> id_of(std::string_view content) const;
  const std::map<TokenId, AddedToken>& by_id() const { return tokens_; }

 private:
  std::map<TokenId, AddedToken> tokens_;
  std::map<std::string, TokenId, std::less<>> ids_;
};

/// Finds added tokens in a text, with leftmost-longest matching.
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

  /// Returns the longest token that `text` starts with. A special token must lie within the first
  /// `trusted` bytes.
  const Entry* longest(std::string_view text, size_t trusted) const;

  std::vector<Entry> entries_;
  std::vector<Node> nodes_ = std::vector<Node>(1);
  /// The bytes that some token starts with.
  std::array<bool, 256> starts_{};
};

}  // namespace kbit::text
