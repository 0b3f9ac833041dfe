#include "text/tokenizer/added_tokens.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/utf8.h"
#include "text/tokenizer/unicode.h"

namespace kbit::text {
namespace {

/// `text` is valid UTF-8 and not empty.
utf8::Character last_character(std::string_view text) {
  return utf8::first(text.substr(utf8::floor_boundary(text, text.size() - 1)));
}

bool touches_word(std::string_view text, ByteRange range) {
  return (range.begin > 0 && is_word_character(last_character(text.substr(0, range.begin)).code)) ||
         (range.end < text.size() && is_word_character(utf8::first(text.substr(range.end)).code));
}

size_t skip_space_backward(std::string_view text, size_t at, size_t limit) {
  while (at > limit) {
    const utf8::Character character = last_character(text.substr(0, at));
    if (!is_white_space(character.code)) break;
    at -= character.length;
  }
  return at;
}

size_t skip_space_forward(std::string_view text, size_t at) {
  while (at < text.size()) {
    const utf8::Character character = utf8::first(text.substr(at));
    if (!is_white_space(character.code)) break;
    at += character.length;
  }
  return at;
}

}  // namespace

TokenId AddedTokens::add(AddedToken token, const Vocabulary& vocabulary) {
  KBIT_CHECK(!token.content.empty());
  const TokenId next =
      std::max(vocabulary.count(), tokens_.empty() ? 0 : tokens_.rbegin()->first + 1);
  const TokenId id = id_of(token.content).value_or(vocabulary.id_of(token.content).value_or(next));
  put(std::move(token), id);
  return id;
}

void AddedTokens::put(AddedToken token, TokenId id) {
  if (const std::optional<TokenId> old = id_of(token.content)) tokens_.erase(*old);
  if (tokens_.contains(id)) ids_.erase(tokens_[id].content);
  ids_[token.content] = id;
  tokens_[id] = std::move(token);
}

std::optional<TokenId> AddedTokens::id_of(std::string_view content) const {
  const auto found = ids_.find(content);
  return found != ids_.end() ? std::optional(found->second) : std::nullopt;
}

void AddedTokenFinder::add(std::string_view spelling, TokenId id, const AddedToken& token) {
  if (spelling.empty()) return;  // Normalization left nothing to look for.
  starts_[static_cast<unsigned char>(spelling.front())] = true;
  std::int32_t node = 0;
  for (const char byte : spelling) {
    const auto fresh = static_cast<std::int32_t>(nodes_.size());
    node = nodes_[node].children.try_emplace(byte, fresh).first->second;
    if (node == fresh) nodes_.emplace_back();
  }
  if (nodes_[node].entry) return;
  nodes_[node].entry = static_cast<std::int32_t>(entries_.size());
  entries_.push_back({id, spelling.size(), token});
}

const AddedTokenFinder::Entry* AddedTokenFinder::longest(std::string_view text,
                                                         size_t trusted) const {
  const Entry* best = nullptr;
  const Node* node = nodes_.data();
  for (const char byte : text) {
    const auto child = node->children.find(byte);
    if (child == node->children.end()) break;
    node = &nodes_[child->second];
    if (!node->entry) continue;
    const Entry& entry = entries_[*node->entry];
    if (!entry.token.special || entry.length <= trusted) best = &entry;
  }
  return best;
}

void AddedTokenFinder::split(std::string_view text, std::span<const ByteRange> untrusted,
                             const std::function<void(TokenId)>& on_token,
                             const std::function<void(ByteRange)>& on_text) const {
  size_t reported = 0;
  for (size_t at = 0; at < text.size(); ++at) {
    if (!starts_[static_cast<unsigned char>(text[at])]) continue;
    while (!untrusted.empty() && untrusted.front().end <= at) untrusted = untrusted.subspan(1);
    const size_t trusted_end = untrusted.empty() ? text.size() : std::max(at, untrusted[0].begin);
    const Entry* entry = longest(text.substr(at), trusted_end - at);
    if (entry == nullptr || !text.substr(0, at).ends_with(entry->token.only_after)) continue;

    ByteRange match{at, at + entry->length};
    at = match.end - 1;
    if (entry->token.single_word && touches_word(text, match)) continue;
    if (entry->token.lstrip) match.begin = skip_space_backward(text, match.begin, reported);
    if (entry->token.rstrip) match.end = skip_space_forward(text, match.end);
    if (reported < match.begin) on_text({reported, match.begin});
    on_token(entry->id);
    reported = match.end;
  }
  if (reported < text.size()) on_text({reported, text.size()});
}

}  // namespace kbit::text
