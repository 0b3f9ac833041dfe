// Grammar rules for the characters and whitespace of JSON.
#pragma once

#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "engine/grammar/grammar.h"

namespace kbit::grammar {

inline constexpr char32_t kLastCharacter = 0x10FFFF;

/// Ranges of code points, both ends included.
using Characters = std::vector<std::pair<char32_t, char32_t>>;

/// The results of these two are sorted, and their ranges do not touch.
Characters complement(Characters characters);
Characters intersection(const Characters& first, const Characters& second);
/// Returns `characters` without the ASCII characters in `excluded`.
Characters without(Characters characters, std::string_view excluded);

/// How a string writes its characters: as they are, as JSON does, or as Python does between
/// apostrophes.
enum class Escaping { none, json, python };

/// Returns the escape sequence for a quote, a backslash or a control character.
std::string escape_sequence(char32_t code);
/// Matches one of `characters`.
void add_character(Grammar& grammar, Node from, Node to, const Characters& characters,
                   Escaping escaping);

/// Matches nothing, a space, or a newline with limited indentation, so that a model cannot stall.
Rule add_whitespace(Grammar& grammar);

}  // namespace kbit::grammar
