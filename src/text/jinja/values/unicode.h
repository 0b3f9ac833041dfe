// Character classes and case mapping, as in Python. utf8proc lacks a few properties, so these
// differ from it: Ethiopic and other rare digits, Han numerals, the case of modifier letters such
// as ª, and the title case of nine Greek letters with an iota below.
#pragma once

#include "text/jinja/values/text.h"

namespace kbit::jinja {

bool is_space(char32_t code);
bool is_line_break(char32_t code);
bool is_letter(char32_t code);
bool is_decimal(char32_t code);
bool is_digit(char32_t code);
bool is_numeric(char32_t code);
bool is_alphanumeric(char32_t code);
bool is_printable(char32_t code);
/// Whether the code may appear in UTF-8: it is in range, and no surrogate.
bool is_scalar_value(char32_t code);

/// Whether there are cased characters, and all of them are in that case.
bool is_lower_case(std::string_view text);
bool is_upper_case(std::string_view text);

Text to_lower(const Text& text);
Text to_upper(const Text& text);
Text fold_case(const Text& text);
Text swap_case(const Text& text);
Text capitalize(const Text& text);
Text to_title(const Text& text);

}  // namespace kbit::jinja
