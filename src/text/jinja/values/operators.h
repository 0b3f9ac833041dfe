// The operators that evaluate all of their operands.
#pragma once

#include <cstdint>

#include "text/jinja/values/value.h"

namespace kbit::jinja {

enum class Operator : std::uint8_t {
  add,
  subtract,
  multiply,
  divide,
  floor_divide,
  modulo,
  power,
  concatenate,
  equal,
  not_equal,
  less,
  less_equal,
  greater,
  greater_equal,
  in,
  not_in,
};

std::string_view spelling_of(Operator op);
Value apply_operator(Operator op, const Value& left, const Value& right);
Value negate(const Value& number);
/// Unary plus, which makes a boolean an integer.
Value affirm(const Value& number);
/// The filter `escape`, which returns markup unchanged and HTML-escapes anything else.
Value escape(const Value& value);

}  // namespace kbit::jinja
