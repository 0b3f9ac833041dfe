#include "text/tokenizer/detokenizer.h"

#include <charconv>
#include <optional>
#include <utility>

#include "base/utf8.h"
#include "text/tokenizer/byte_level.h"

namespace kbit::text {
namespace {

std::string replace_matches(std::string_view text, const Pattern& pattern,
                            std::string_view replacement) {
  std::string result;
  size_t copied = 0;
  pattern.find_all(text, [&](ByteRange match) {
    result.append(text.substr(copied, match.begin - copied)).append(replacement);
    copied = match.end;
  });
  return result.append(text.substr(copied));
}

std::optional<char> fallback_byte(std::string_view token) {
  if (token.size() != 6 || !token.starts_with("<0x") || !token.ends_with('>')) return {};
  unsigned char byte = 0;
  if (std::from_chars(&token[3], &token[5], byte, 16).ptr != &token[5]) return {};
  return static_cast<char>(byte);
}

}  // namespace

std::string token_bytes(const DetokenizerRules& rules, std::string_view spelling, bool is_first) {
  if (spelling.empty()) return {};
  std::string token(spelling);
  for (const DetokenizerRules::Replacement& rule : rules.replacements) {
    token = replace_matches(token, rule.pattern, is_first ? rule.text_at_start : rule.text);
  }
  if (rules.byte_level) {
    token = from_byte_level(token).value_or(token);
  } else if (const auto byte = rules.byte_fallback ? fallback_byte(token) : std::nullopt) {
    token = *byte;
  }
  return is_first ? token : rules.separator + token;
}

std::string Detokenizer::push(std::string_view spelling) {
  if (spelling.empty()) return {};
  bytes_ += token_bytes(*rules_, spelling, std::exchange(at_start_, false));
  return release(false);
}

std::string Detokenizer::release(bool at_end) {
  using enum utf8::Character::Status;
  std::string text;
  std::string_view rest = bytes_;
  while (!rest.empty()) {
    const utf8::Character character = utf8::first(rest);
    if (character.status == incomplete && !at_end) break;
    // With byte fallback each bad byte becomes U+FFFD; otherwise each bad sequence does.
    const size_t length = character.status != valid && rules_->byte_fallback ? 1 : character.length;
    if (strip_left_ > 0 && rest.substr(0, length) == rules_->strip) {
      --strip_left_;
    } else {
      strip_left_ = 0;
      utf8::append(text, character.code);
    }
    rest.remove_prefix(length);
  }
  bytes_.erase(0, bytes_.size() - rest.size());
  return text;
}

}  // namespace kbit::text
