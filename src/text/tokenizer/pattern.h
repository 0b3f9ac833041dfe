#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <utility>

#include "text/byte_range.h"

namespace kbit::text {

/// A string or regular expression to find in valid UTF-8. Copies are cheap and thread-safe.
class Pattern {
 public:
  using MatchSink = std::function<void(ByteRange)>;

  static Pattern literal(std::string text);
  /// Compiles Oniguruma syntax, as the `tokenizers` library does. Throws an Error if it is
  /// malformed.
  static Pattern regex(std::string_view source);
  /// Compiles Python's syntax, in which `^` and `$` mean the ends of the text and not of a line.
  static Pattern python_regex(std::string_view source);
  /// Matches each single character that passes `test`.
  static Pattern characters(bool (*test)(char32_t));

  /// Reports matches from left to right. They do not overlap.
  void find_all(std::string_view text, const MatchSink& on_match) const { find_(text, on_match); }
  bool occurs_in(std::string_view text) const;

 private:
  using Finder = std::function<void(std::string_view, const MatchSink&)>;
  explicit Pattern(Finder find) : find_(std::move(find)) {}

  Finder find_;
};

}  // namespace kbit::text
