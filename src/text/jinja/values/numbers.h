// Numbers to and from text, as Python reads and writes them in any locale.
#pragma once

#include <charconv>
#include <optional>
#include <string>
#include <string_view>

#include "text/jinja/values/value.h"

namespace kbit::jinja {

/// `int(text, base)`. With base 0, a prefix such as 0x decides.
std::optional<Integer> parse_integer(std::string_view text, int base);
/// `float(text)`.
std::optional<double> parse_float(std::string_view text);
/// `int(number)`. Throws if it is not finite, or too large.
Integer truncate_to_integer(double number);

/// The shortest text that reads back as `number`: 1.0, 1e-05, inf.
std::string float_repr(double number);
/// Formats like printf's %f or %e.
std::string float_digits(double number, std::chars_format format, int precision);

/// The `checked_` functions throw on overflow.
Integer checked_add(Integer left, Integer right);
Integer checked_subtract(Integer left, Integer right);
Integer checked_multiply(Integer left, Integer right);

}  // namespace kbit::jinja
