#include "text/jinja/values/operators.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "base/error.h"
#include "text/jinja/values/comparison.h"
#include "text/jinja/values/formatting.h"
#include "text/jinja/values/numbers.h"
#include "text/jinja/values/printing.h"
#include "text/jinja/values/text_operations.h"

namespace kbit::jinja {
namespace {

bool divides(Operator op) {
  return op == Operator::divide || op == Operator::floor_divide || op == Operator::modulo;
}

Integer integer_power(Integer base, Integer exponent) {
  Integer result = 1;
  for (; exponent > 0; exponent /= 2) {
    if (exponent % 2 == 1) result = checked_multiply(result, base);
    if (exponent > 1) base = checked_multiply(base, base);
  }
  return result;
}

Integer integer_arithmetic(Operator op, Integer left, Integer right) {
  if (op == Operator::add) return checked_add(left, right);
  if (op == Operator::subtract) return checked_subtract(left, right);
  if (op == Operator::multiply) return checked_multiply(left, right);
  if (op == Operator::power) return integer_power(left, right);
  // Dividing the lowest integer by -1 would trap.
  if (right == -1) return op == Operator::modulo ? 0 : checked_subtract(0, left);
  // C++ rounds a quotient toward zero, and Python rounds it down.
  const bool rounded_up = left % right != 0 && (left < 0) != (right < 0);
  if (op == Operator::modulo) return (left % right) + (rounded_up ? right : 0);
  return (left / right) - (rounded_up ? 1 : 0);
}

double float_power(double base, double exponent) {
  const double result = std::pow(base, exponent);
  if (!std::isfinite(result) && std::isfinite(base) && std::isfinite(exponent)) {
    throw error("{} to the power of {} is no finite real number", base, exponent);
  }
  return result;
}

double float_arithmetic(Operator op, double left, double right) {
  if (op == Operator::add) return left + right;
  if (op == Operator::subtract) return left - right;
  if (op == Operator::multiply) return left * right;
  if (op == Operator::divide) return left / right;
  if (op == Operator::power) return float_power(left, right);
  double remainder = std::fmod(left, right);
  double quotient = std::round((left - remainder) / right);
  if (remainder != 0 && (remainder < 0) != (right < 0)) {
    remainder += right;
    quotient -= 1;
  }
  return op == Operator::modulo ? std::copysign(remainder, right)
                                : std::copysign(quotient, left / right);
}

Value number_arithmetic(Operator op, const Value& left, const Value& right) {
  if (divides(op) && !right.truthy()) throw error("division by zero");
  const bool fractional = op == Operator::divide || (op == Operator::power && right.as_float() < 0);
  if (left.is_integer() && right.is_integer() && !fractional) {
    return integer_arithmetic(op, left.as_integer(), right.as_integer());
  }
  return float_arithmetic(op, left.as_float(), right.as_float());
}

Text concatenate(const Value& left, const Value& right) {
  Text text;
  append_str(text, left);
  append_str(text, right);
  return text;
}

bool is_list_or_tuple(const Value& value) {
  return value.is(SequenceKind::list) || value.is(SequenceKind::tuple);
}

std::optional<Value> add_containers(const Value& left, const Value& right) {
  if (left.is_string() && right.is_string()) {
    if (!left.is_markup() && !right.is_markup()) return concatenate(left, right);
    return Value(concatenate(escape(left), escape(right))).with_markup(true);
  }
  if (!is_list_or_tuple(left) || !right.is(left.as_sequence().kind)) return std::nullopt;
  Items items = left.as_sequence().items;
  items.insert(items.end(), right.as_sequence().items.begin(), right.as_sequence().items.end());
  return Sequence{.kind = left.as_sequence().kind, .items = std::move(items)};
}

std::optional<Value> repeat_container(const Value& value, const Value& times) {
  const size_t count = std::max<std::int64_t>(times.as_index(), 0);
  if (value.is_string()) return value.derive(repeat(value.as_text(), count));
  if (!is_list_or_tuple(value)) return std::nullopt;
  const Items& once = value.as_sequence().items;
  Items items;
  for (size_t done = 0; done < count && !once.empty(); ++done) {
    items.insert(items.end(), once.begin(), once.end());
  }
  return Sequence{.kind = value.as_sequence().kind, .items = std::move(items)};
}

Value arithmetic(Operator op, const Value& left, const Value& right) {
  if (left.is_number() && right.is_number()) return number_arithmetic(op, left, right);
  if (op == Operator::modulo && left.is_string()) return format_with_percent(left, right);
  left.require_defined();
  right.require_defined();
  std::optional<Value> result;
  if (op == Operator::add) {
    result = add_containers(left, right);
  } else if (op == Operator::multiply && (left.is_integer() || right.is_integer())) {
    result = right.is_integer() ? repeat_container(left, right) : repeat_container(right, left);
  }
  if (!result) {
    throw error("'{}' cannot be applied to {} and {}", spelling_of(op), left.type_name(),
                right.type_name());
  }
  return std::move(*result);
}

}  // namespace

std::string_view spelling_of(Operator op) {
  constexpr std::array<std::string_view, 16> kSpellings = {
      "+", "-", "*", "/", "//", "%", "**", "~", "==", "!=", "<", "<=", ">", ">=", "in", "not in"};
  return kSpellings.at(static_cast<size_t>(op));
}

Value apply_operator(Operator op, const Value& left, const Value& right) {
  switch (op) {
    case Operator::concatenate:
      return concatenate(left, right);
    case Operator::equal:
      return equal(left, right);
    case Operator::not_equal:
      return !equal(left, right);
    case Operator::less:
      return std::is_lt(compare(left, right));
    case Operator::less_equal:
      return std::is_lteq(compare(left, right));
    case Operator::greater:
      return std::is_gt(compare(left, right));
    case Operator::greater_equal:
      return std::is_gteq(compare(left, right));
    case Operator::in:
      return contains(right, left);
    case Operator::not_in:
      return !contains(right, left);
    default:
      return arithmetic(op, left, right);
  }
}

Value negate(const Value& number) {
  if (number.is_integer()) return checked_subtract(0, number.as_integer());
  return -number.as_float();
}

Value affirm(const Value& number) {
  if (number.is_integer()) return number.as_integer();
  return number.as_float();
}

Value escape(const Value& value) {
  if (value.is_markup()) return value;
  return Value(escape_html(to_str(value).as_text())).with_markup(true);
}

}  // namespace kbit::jinja
