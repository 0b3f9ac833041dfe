// Properties of characters, as the `tokenizers` library sees them.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace kbit::text {

enum class NormalForm { nfc, nfd, nfkc, nfkd };

bool is_number(char32_t code);
bool is_white_space(char32_t code);
bool is_word_character(char32_t code);

/// `text` is valid UTF-8.
std::string to_normal_form(std::string_view text, NormalForm form);

/// A copy of `text` for a regular expression library that may know only Unicode 14. Each newer
/// character is swapped for an old one of its category and length. Gives nothing if there is none.
std::optional<std::string> with_older_characters(std::string_view text);

}  // namespace kbit::text
