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
/// Maps each character of valid UTF-8 to its simple lower case.
std::string to_lower_case(std::string_view text);

/// Returns a copy of `text` for a regular expression library that may know only Unicode 14, with
/// each newer character replaced by an old one of the same category and length. Returns nothing if
/// `text` has no such character.
std::optional<std::string> with_older_characters(std::string_view text);

}  // namespace kbit::text
