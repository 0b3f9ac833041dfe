#include "engine/grammar/token_trie.h"

#include <algorithm>

#include "text/output/output_format.h"
#include "text/tokenizer/detokenizer.h"

namespace kbit::grammar {

std::string spelling_in_grammar(const text::Tokenizer& tokenizer, TokenId id) {
  if (tokenizer.is_special(id)) return text::marked_as_special(tokenizer.spelling(id));
  std::string bytes = text::token_bytes(tokenizer.detokenizer_rules(), tokenizer.spelling(id));
  return bytes.find(static_cast<char>(text::kSpecialMark)) == std::string::npos ? bytes
                                                                                : std::string();
}

TokenTrie::TokenTrie(const text::Tokenizer& tokenizer) {
  std::vector<TokenId> order;
  for (TokenId id = 0; id < tokenizer.size(); ++id) {
    bytes_.push_back(spelling_in_grammar(tokenizer, id));
    if (!bytes_.back().empty()) order.push_back(id);
  }
  std::ranges::sort(order, {}, [&](TokenId id) -> const std::string& { return bytes_[id]; });

  std::vector<size_t> path;
  const auto shorten_path = [&](size_t length) {
    for (; path.size() > length; path.pop_back())
      entries_[path.back()].after = static_cast<std::int32_t>(entries_.size());
  };
  for (const TokenId id : order) {
    const std::string& word = bytes_[id];
    size_t shared = 0;
    while (shared < std::min(path.size(), word.size() - 1) &&
           entries_[path[shared]].byte == static_cast<std::uint8_t>(word[shared])) {
      ++shared;
    }
    shorten_path(shared);
    for (size_t i = shared; i < word.size(); ++i) {
      path.push_back(entries_.size());
      entries_.push_back({static_cast<std::uint8_t>(word[i]), static_cast<int>(i), 0, -1});
    }
    entries_.back().token = id;
    longest_ = std::max(longest_, static_cast<int>(word.size()));
  }
  shorten_path(0);
}

}  // namespace kbit::grammar
