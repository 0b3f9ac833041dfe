#pragma once

#include <string_view>
#include <vector>

#include "engine/grammar/json_scalars.h"

namespace kbit::grammar {

/// The syntax tree of a regular expression, in the subset of ECMAScript's that an automaton can
/// match. JSON Schema's `pattern` uses it.
struct Regex {
  enum class Kind {
    characters,
    sequence,
    choice,
    repeat,
    start,
    end,
    lookahead,
    negative_lookahead
  };

  /// Throws an Error that names what it cannot read.
  static Regex parse(std::string_view pattern);

  Kind kind;
  /// ECMAScript and Python disagree on what `.`, `\d`, `\s` and `\w` match. These are the
  /// characters that match in both, and those that may match in either.
  Characters certain;
  Characters possible;
  std::vector<Regex> parts;
  Count count{1, 1};
};

}  // namespace kbit::grammar
