// The pieces of JSON text that hold no other value.
#pragma once

#include <limits>
#include <utility>
#include <vector>

#include "engine/grammar/grammar.h"

namespace kbit::grammar {

inline constexpr char32_t kLastCharacter = 0x10FFFF;

/// Ranges of code points, both ends included.
using Characters = std::vector<std::pair<char32_t, char32_t>>;

/// One of `characters`, as a JSON string writes it.
void add_character(Grammar& grammar, Node from, Node to, const Characters& characters);

/// Nothing, a space, or a new line with some indentation: never so much that a model could stall.
Rule add_whitespace(Grammar& grammar);

struct Interval {
  struct Bound {
    long double value;
    bool is_excluded = false;
  };

  Bound low{-std::numeric_limits<long double>::infinity()};
  Bound high{std::numeric_limits<long double>::infinity()};
};

/// Numbers of a limited count of digits, so that each comes to an end.
void add_number(Grammar& grammar, Node from, Node to, const Interval& interval, bool is_integer);

}  // namespace kbit::grammar
