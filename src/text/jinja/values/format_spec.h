// Formats one value, as Python's format() does.
#pragma once

#include <optional>

#include "text/jinja/values/value.h"

namespace kbit::jinja {

/// `[[fill]align][sign][#][0][width][grouping][.precision][type]`. A char is 0 if not given.
struct FormatSpec {
  std::optional<Text> fill;
  char align = 0;
  char sign = 0;
  bool alternate = false;
  bool zero_padded = false;
  size_t width = 0;
  char grouping = 0;
  std::optional<size_t> precision;
  char type = 0;
  /// The minimum number of digits, which is what a precision means for an integer under `%`.
  size_t min_digits = 0;
};

/// Reads the digits at `offset` and moves past them; 0 if there are none.
size_t read_count(std::string_view text, size_t& offset);
FormatSpec parse_format_spec(const Text& text);
Text format_value(const Value& value, const FormatSpec& spec);

}  // namespace kbit::jinja
