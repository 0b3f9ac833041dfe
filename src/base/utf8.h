#pragma once

#include <string>
#include <string_view>

namespace kbit::utf8 {

inline constexpr char32_t kReplacement = 0xFFFD;

struct Character {
  enum class Status { valid, invalid, incomplete };

  /// The code point, or kReplacement if the sequence is not valid.
  char32_t code;
  /// The bytes consumed, at least one. For an invalid sequence, that is its longest valid prefix.
  size_t length;
  /// `incomplete` means that the text ends inside the character.
  Status status;
};

/// Decodes the first character of `text`, which must not be empty.
Character first(std::string_view text);
void append(std::string& text, char32_t code);

constexpr bool starts_character(char byte) {
  return (static_cast<unsigned char>(byte) & 0xC0U) != 0x80U;
}

/// Returns the last character boundary at or before `offset`.
size_t floor_boundary(std::string_view text, size_t offset);
/// Returns the offset of the first byte that is not part of a valid character, or npos.
size_t find_invalid(std::string_view text);
/// Throws an Error that names `what` and the offset, unless `text` is valid UTF-8.
void require_valid(std::string_view text, std::string_view what);

}  // namespace kbit::utf8
