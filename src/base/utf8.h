#pragma once

#include <string>
#include <string_view>

namespace kbit::utf8 {

inline constexpr char32_t kReplacement = 0xFFFD;

struct Character {
  enum class Status { valid, invalid, incomplete };

  /// kReplacement unless valid.
  char32_t code;
  /// Bytes taken, at least one: for a bad sequence, its longest start that could have been good.
  size_t length;
  /// `incomplete` means that the text ends inside the character.
  Status status;
};

/// The first character of `text`, which must not be empty.
Character first(std::string_view text);
void append(std::string& text, char32_t code);

constexpr bool starts_character(char byte) {
  return (static_cast<unsigned char>(byte) & 0xC0U) != 0x80U;
}

/// The last place up to `offset` where `text` can be cut without splitting a character.
size_t floor_boundary(std::string_view text, size_t offset);
/// The offset of the first byte that is no part of a valid character, or npos.
size_t find_invalid(std::string_view text);
/// Throws an Error that names `what` and the offset, unless `text` is valid UTF-8.
void require_valid(std::string_view text, std::string_view what);

}  // namespace kbit::utf8
