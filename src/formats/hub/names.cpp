#include "formats/hub/names.h"

#include <algorithm>

namespace kbit::hub {
namespace {

bool is_hex(std::string_view text, size_t digits) {
  return text.size() == digits && text.find_first_not_of("0123456789abcdef") == text.npos;
}

bool is_word_character(char c) {
  return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9') || c == '_';
}

}  // namespace

bool is_plain_name(std::string_view text) {
  constexpr size_t kMaxLength = 96;
  return !text.empty() && text.size() <= kMaxLength && is_word_character(text.front()) &&
         is_word_character(text.back()) && std::ranges::all_of(text, [](char c) {
           return is_word_character(c) || c == '-' || c == '.';
         });
}

bool is_model_id(std::string_view text) {
  // The cache spells the slash as "--".
  if (text.find("--") != text.npos || text.find("..") != text.npos) return false;
  const size_t slash = text.find('/');
  return is_plain_name(text.substr(0, slash)) &&
         (slash == text.npos || is_plain_name(text.substr(slash + 1)));
}

bool is_sha1(std::string_view text) {
  return is_hex(text, 40);
}

bool is_sha256(std::string_view text) {
  return is_hex(text, 64);
}

}  // namespace kbit::hub
