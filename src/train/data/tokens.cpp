#include "train/data/tokens.h"

#include <algorithm>
#include <optional>

#include "base/error.h"
#include "text/tokenizer/detokenizer.h"

namespace kbit::train {

EndTokens::EndTokens(const ModelText& model, const std::string& eos_token)
    : tokenizer_(*model.tokenizer) {
  if (!eos_token.empty()) {
    const std::optional<TokenId> id = tokenizer_.id_of(eos_token);
    if (!id) {
      throw error("--eos-token '{}' is not a token of this model", eos_token)
          .cure("spell it as tokenizer_config.json does");
    }
    ids_.push_back(*id);
  }
  if (tokenizer_.eos_id()) ids_.push_back(*tokenizer_.eos_id());
  ids_.insert(ids_.end(), model.end_ids.begin(), model.end_ids.end());
  ids_.insert(ids_.end(), tokenizer_.stop_ids().begin(), tokenizer_.stop_ids().end());
  std::erase_if(ids_, [&](TokenId id) { return tokenizer_.spelling(id).empty(); });
}

TokenId EndTokens::default_id() const {
  if (!ids_.empty()) return ids_.front();
  throw error("the model has no end token").cure("name one with --eos-token");
}

bool EndTokens::contains(TokenId id) const {
  return std::ranges::find(ids_, id) != ids_.end();
}

std::optional<TokenId> EndTokens::ending(std::string_view text) const {
  const std::string_view trimmed = text.substr(0, text.find_last_not_of(" \t\r\n") + 1);
  for (const TokenId id : ids_) {
    if (trimmed.ends_with(tokenizer_.spelling(id))) return id;
  }
  return {};
}

std::string_view EndTokens::strip(std::string_view text) const {
  const std::optional<TokenId> id = ending(text);
  return id ? text.substr(0, text.rfind(tokenizer_.spelling(*id))) : text;
}

bool starts_with(std::span<const TokenId> ids, std::span<const TokenId> start) {
  return ids.size() >= start.size() && std::ranges::equal(ids.first(start.size()), start);
}

void extend(Example& example, std::span<const TokenId> ids, bool trained) {
  for (const TokenId id : ids) {
    example.trained.push_back(trained && !example.ids.empty());
    example.ids.push_back(id);
  }
}

TokenIds encode_continuation(const text::Tokenizer& tokenizer, std::string_view text,
                             size_t guarded) {
  // The text is tokenized after an anchor character that no token merges it with.
  for (const std::string_view anchor : {"0", "\n", "\x01"}) {
    const text::ByteRange range{0, anchor.size() + guarded};
    const TokenIds before = tokenizer.encode(anchor, false);
    const TokenIds ids = tokenizer.encode_guarded(std::string(anchor).append(text), {&range, 1});
    if (starts_with(ids, before)) return {ids.begin() + std::ssize(before), ids.end()};
  }
  throw error("the tokenizer cannot begin a token where the answer begins");
}

TokenIds ids_from(const text::Tokenizer& tokenizer, std::span<const TokenId> ids, size_t offset) {
  // No token spans a special token, so only the text up to the next one is tokenized again.
  text::Detokenizer detokenizer(tokenizer.detokenizer_rules());
  std::string plain;
  auto next = ids.begin();
  for (; next != ids.end(); ++next) {
    const std::string piece = detokenizer.push(tokenizer.spelling(*next));
    if (tokenizer.is_special(*next) && plain.size() + piece.size() > offset) break;
    plain += piece;
  }
  plain.erase(0, offset);
  TokenIds result = encode_continuation(tokenizer, plain, plain.size());
  result.insert(result.end(), next, ids.end());
  return result;
}

}  // namespace kbit::train
