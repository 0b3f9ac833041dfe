#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "text/tokenizer/tokenizer.h"

namespace kbit::grammar {

/// The bytes of token `id` as a grammar sees them. Empty if no grammar can allow it.
std::string spelling_in_grammar(const text::Tokenizer& tokenizer, TokenId id);

/// The vocabulary as a trie of bytes, so that one rejected byte rules out a whole subtree of
/// tokens.
class TokenTrie {
 public:
  explicit TokenTrie(const text::Tokenizer& tokenizer);

  /// A node of the trie. The entries are in depth-first order.
  struct Entry {
    std::uint8_t byte;
    /// How many bytes come before it.
    std::int32_t depth;
    /// The index of the first entry after this subtree.
    std::int32_t after;
    /// The token that ends here, or -1. Tokens of the same bytes have an entry each.
    TokenId token;
  };

  const std::vector<Entry>& entries() const { return entries_; }
  const std::string& bytes_of(TokenId id) const { return bytes_[id]; }
  int size() const { return static_cast<int>(bytes_.size()); }
  int longest() const { return longest_; }

 private:
  std::vector<std::string> bytes_;
  std::vector<Entry> entries_;
  int longest_ = 0;
};

}  // namespace kbit::grammar
