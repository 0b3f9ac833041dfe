// Filters for numbers, and for values of any type.
#include <algorithm>
#include <array>
#include <cmath>

#include "base/error.h"
#include "text/jinja/builtins/builtins.h"
#include "text/jinja/values/access.h"
#include "text/jinja/values/iteration.h"
#include "text/jinja/values/json_conversion.h"
#include "text/jinja/values/numbers.h"
#include "text/jinja/values/operators.h"
#include "text/jinja/values/printing.h"

namespace kbit::jinja {
namespace {

Value abs_filter(const Value& self, const Arguments& /*args*/) {
  return std::signbit(self.as_float()) ? negate(self) : affirm(self);
}

Value attr_filter(const Value& self, const Arguments& args) {
  return get_attribute_only(self, args[0]);
}

Value default_filter(const Value& self, const Arguments& args) {
  return self.is_undefined() || (args[1].truthy() && !self.truthy()) ? args[0] : self;
}

std::optional<double> read_as_float(const Value& value) {
  value.require_defined();
  if (value.is_number()) return value.as_float();
  return value.is_string() ? parse_float(value.as_view()) : std::nullopt;
}

Value float_filter(const Value& self, const Arguments& args) {
  const std::optional<double> number = read_as_float(self);
  return number ? Value(*number) : args[0];
}

Value int_filter(const Value& self, const Arguments& args) {
  if (self.is_integer()) return self.as_integer();
  if (self.is_string()) {
    const auto base = static_cast<int>(std::clamp<std::int64_t>(args[1].as_index(), -1, 37));
    if (const std::optional<Integer> number = parse_integer(self.as_view(), base)) return *number;
  }
  const std::optional<double> number = read_as_float(self);
  return number && std::isfinite(*number) ? Value(truncate_to_integer(*number)) : args[0];
}

/// Python's round(): to the nearest, and halfway to the even.
Value round_to_even(const Value& number, std::int64_t places) {
  constexpr std::int64_t kExactPlaces = 400;
  if (number.is_integer() && places >= 0) return number.as_integer();
  if (number.is_integer()) {
    const Integer unit = apply_operator(Operator::power, 10, -places).as_integer();
    const Integer below = apply_operator(Operator::floor_divide, number, unit).as_integer();
    const Integer rest = apply_operator(Operator::modulo, number, unit).as_integer();
    const bool up = rest > unit / 2 || (rest == unit / 2 && below % 2 != 0);
    return checked_multiply(up ? below + 1 : below, unit);
  }
  const double value = number.as_float();
  if (!std::isfinite(value) || places > kExactPlaces) return value;
  if (places >= 0) {
    return parse_float(float_digits(value, std::chars_format::fixed, static_cast<int>(places)))
        .value();
  }
  const double unit = std::pow(10.0, -places);
  return std::isinf(unit) ? 0 * value : std::nearbyint(value / unit) * unit;
}

Value round_filter(const Value& self, const Arguments& args) {
  const std::string_view method = args[1].as_view();
  if (method == "common") return round_to_even(self, args[0].as_index());
  if (method != "ceil" && method != "floor") {
    throw error("there is no way to round named {}", describe(args[1]))
        .cure("use 'common', 'ceil' or 'floor'");
  }
  const double scale = std::pow(10.0, args[0].as_float());
  const double scaled = self.as_float() * scale;
  // Adding zero turns -0.0 into 0.0, as Python's detour through an integer does.
  return ((method == "ceil" ? std::ceil(scaled) : std::floor(scaled)) + 0.0) / scale;
}

Value tojson_filter(const Value& self, const Arguments& args) {
  const Value& indent = args[1];
  JsonStyle style{.ascii_only = args[0].truthy(),
                  .sort_keys = args[3].truthy(),
                  .item_separator = Text(indent.is_none() ? ", " : ","),
                  .key_separator = Text(": ")};
  if (indent.is_string()) {
    style.indent = indent.as_text();
  } else if (!indent.is_none()) {
    style.indent = apply_operator(Operator::multiply, Text(" "), indent).as_text();
  }
  if (!args[2].is_none()) {
    const auto [between_items, after_key] = pair_of(args[2]);
    style.item_separator = between_items.as_text();
    style.key_separator = after_key.as_text();
  }
  return to_json_text(self, style);
}

constexpr auto kValueFilters = std::to_array<Builtin>({
    {"abs", "", abs_filter},
    {"attr", "name", attr_filter},
    {"d", "default_value='', boolean=false", default_filter},
    {"default", "default_value='', boolean=false", default_filter},
    {"float", "default=0.0", float_filter},
    {"int", "default=0, base=10", int_filter},
    {"round", "precision=0, method='common'", round_filter},
    // transformers puts json.dumps in the place of Jinja's filter.
    {"tojson", "ensure_ascii=false, indent=none, separators=none, sort_keys=false", tojson_filter},
});

}  // namespace

std::span<const Builtin> value_filters() {
  return kValueFilters;
}

}  // namespace kbit::jinja
