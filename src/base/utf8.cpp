#include "base/utf8.h"

#include "base/error.h"

namespace kbit::utf8 {

Character first(std::string_view text) {
  using enum Character::Status;
  const auto lead = static_cast<unsigned char>(text[0]);
  if (lead < 0x80) return {lead, 1, valid};
  if (lead < 0xC2 || lead > 0xF4) return {kReplacement, 1, invalid};

  const size_t length = 2 + (lead >= 0xE0 ? 1 : 0) + (lead >= 0xF0 ? 1 : 0);
  // The second byte's range rules out overlong forms, surrogates and values past U+10FFFF.
  unsigned low = 0x80;
  unsigned high = 0xBF;
  if (lead == 0xE0) low = 0xA0;
  if (lead == 0xF0) low = 0x90;
  if (lead == 0xED) high = 0x9F;
  if (lead == 0xF4) high = 0x8F;
  char32_t code = lead & (0x7FU >> length);
  for (size_t i = 1; i < length; ++i, low = 0x80, high = 0xBF) {
    if (i == text.size()) return {kReplacement, i, incomplete};
    const auto byte = static_cast<unsigned char>(text[i]);
    if (byte < low || byte > high) return {kReplacement, i, invalid};
    code = code << 6 | (byte & 0x3FU);
  }
  return {code, length, valid};
}

void append(std::string& text, char32_t code) {
  if (code < 0x80) {
    text += static_cast<char>(code);
    return;
  }
  const int trailing = 1 + (code >= 0x800 ? 1 : 0) + (code >= 0x10000 ? 1 : 0);
  text += static_cast<char>(0xFF80U >> trailing | code >> (6 * trailing));
  for (int i = trailing - 1; i >= 0; --i) text += static_cast<char>(0x80 | (code >> 6 * i & 0x3F));
}

size_t floor_boundary(std::string_view text, size_t offset) {
  if (offset >= text.size()) return text.size();
  while (offset > 0 && !starts_character(text[offset])) --offset;
  return offset;
}

size_t find_invalid(std::string_view text) {
  for (size_t at = 0; at < text.size();) {
    const Character character = first(text.substr(at));
    if (character.status != Character::Status::valid) return at;
    at += character.length;
  }
  return std::string_view::npos;
}

void require_valid(std::string_view text, std::string_view what) {
  const size_t at = find_invalid(text);
  if (at == std::string_view::npos) return;
  throw error("{} is not valid UTF-8: byte 0x{:02X} at offset {}", what,
              static_cast<unsigned char>(text[at]), at)
      .cure("save it as UTF-8, or convert it with iconv");
}

}  // namespace kbit::utf8
