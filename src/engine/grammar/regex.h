#pragma once

#include <cstdint>
#include <limits>
#include <string_view>
#include <vector>

#include "engine/grammar/json_scalars.h"

namespace kbit::grammar {

/// The syntax tree of a regular expression, in the subset of ECMAScript's that needs no
/// backtracking. JSON Schema's `pattern` uses it.
struct Regex {
  enum class Kind { characters, sequence, choice, repeat };
  static constexpr std::int64_t kUnlimited = std::numeric_limits<std::int32_t>::max();

  /// Without anchors, a pattern may match anywhere. Throws an Error that names what it cannot read.
  static Regex parse(std::string_view pattern);
  static Regex any_text(std::int64_t min_count = 0, std::int64_t max_count = kUnlimited);

  /// The minimum and maximum number of characters in a match.
  std::pair<std::int64_t, std::int64_t> lengths() const;
  /// Adds the matches that have none of the ASCII characters in `excluded`, as the inside of a
  /// string. Returns the node after them.
  Node add_to(Grammar& grammar, Node from, Escaping escaping, std::string_view excluded) const;

  Kind kind;
  Characters characters;
  std::vector<Regex> parts;
  std::int64_t min_count = 1;
  std::int64_t max_count = 1;
};

}  // namespace kbit::grammar
