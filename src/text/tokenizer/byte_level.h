// GPT-2's alphabet, in which every byte is a printable character: a space is "Ġ".
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace kbit::text {

/// The regular expression of the `ByteLevel` pre-tokenizer.
inline constexpr std::string_view kByteLevelPattern =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

std::string to_byte_level(std::string_view bytes);
/// Returns nothing if `spelling` has a character outside the alphabet.
std::optional<std::string> from_byte_level(std::string_view spelling);

}  // namespace kbit::text
