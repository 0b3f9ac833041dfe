// Grammar rules for the characters, whitespace and numbers of JSON.
#pragma once

#include <limits>
#include <utility>
#include <vector>

#include "engine/grammar/grammar.h"

namespace kbit::grammar {

inline constexpr char32_t kLastCharacter = 0x10FFFF;

/// Ranges of code points, both ends included.
using Characters = std::vector<std::pair<char32_t, char32_t>>;

/// Matches one of `characters`, escaped as in a JSON string.
void add_character(Grammar& grammar, Node from, Node to, const Characters& characters);

/// Matches nothing, a space, or a newline with limited indentation, so that a model cannot stall.
Rule add_whitespace(Grammar& grammar);

struct Interval {
  struct Bound {
    long double value;
    bool is_excluded = false;
  };

  Bound low{-std::numeric_limits<long double>::infinity()};
  Bound high{std::numeric_limits<long double>::infinity()};
};

/// Matches the numbers in `interval`. Their digits are limited, so that each comes to an end.
void add_number(Grammar& grammar, Node from, Node to, const Interval& interval, bool is_integer);

}  // namespace kbit::grammar
