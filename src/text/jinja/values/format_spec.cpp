#include "text/jinja/values/format_spec.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "text/jinja/values/numbers.h"
#include "text/jinja/values/printing.h"
#include "text/jinja/values/text_operations.h"
#include "text/jinja/values/unicode.h"

namespace kbit::jinja {
namespace {

bool is_among(char letter, std::string_view letters) {
  return letters.find(letter) != kNotFound;
}

[[noreturn]] void refuse_format_type(const Value& value, char type) {
  throw error("the format '{}' does not apply to {}", type, value.type_name());
}

Text fill_of(const FormatSpec& spec) {
  return spec.fill ? *spec.fill : Text(spec.zero_padded ? "0" : " ");
}

Text align_text(const Text& text, const FormatSpec& spec, char usual) {
  const char align = spec.align != 0 ? spec.align : usual;
  const Text fill = fill_of(spec);
  if (align != '^') return pad(text, spec.width, align == '<' ? Side::right : Side::left, fill);
  const size_t half = (std::max(spec.width, text.length()) + text.length()) / 2;
  return pad(pad(text, half, Side::left, fill), spec.width, Side::right, fill);
}

/// Puts separators into the whole part of `number`, after adding zeros to reach `min_width`.
std::string group_digits(const std::string& number, const FormatSpec& spec, size_t min_width) {
  const bool decimal = !is_among(spec.type, "boxX");
  const size_t group = decimal ? 3 : 4;
  size_t left = number.size();
  if (decimal) left = std::min(left, number.find_first_not_of("0123456789"));
  if (left == 0) return number;
  std::string reversed(number.rbegin(), number.rend() - static_cast<std::ptrdiff_t>(left));
  for (size_t count = 0; left > 0 || reversed.size() < min_width; ++count) {
    Sandbox::spend();
    if (count > 0 && count % group == 0) reversed += spec.grouping;
    reversed += left > 0 ? number[--left] : '0';
  }
  return {reversed.rbegin(), reversed.rend()};
}

Text lay_out_number(bool negative, std::string_view prefix, std::string digits,
                    const FormatSpec& spec) {
  Text result;
  if (negative || is_among(spec.sign, "+ ")) result.append(std::string{negative ? '-' : spec.sign});
  result.append(prefix);
  const bool padded_inside = spec.align == '=' || (spec.align == 0 && spec.zero_padded);
  const size_t room = spec.width - std::min(spec.width, result.size());
  const Text fill = fill_of(spec);
  if (spec.grouping != 0) {
    digits = group_digits(digits, spec, padded_inside && fill.view() == "0" ? room : 0);
  }
  result.append(pad(Text(digits), padded_inside ? room : 0, Side::left, fill));
  if (!padded_inside) result = align_text(result, spec, '>');
  return result;
}

std::string in_case_of(char type, const std::string& text) {
  return is_among(type, "XEFG") ? std::string(to_upper(Text(text)).view()) : text;
}

Text format_integer(const Value& value, const FormatSpec& spec) {
  if (spec.precision) throw error("the format of an integer cannot have a precision");
  const Integer number = value.as_integer();
  if (spec.type == 'c') {
    const auto code = static_cast<char32_t>(number);
    if (code != number || !is_scalar_value(code)) throw error("{} is no character", number);
    return align_text(Text(encode(code)), spec, '>');
  }
  const char type = is_among(spec.type, "boxX") ? spec.type : 'd';
  std::string digits = fmt::format(fmt::runtime(std::string{'{', ':', type, '}'}), number);
  if (number < 0) digits.erase(0, 1);
  digits = pad(Text(digits), spec.min_digits, Side::left, Text("0")).view();
  const std::string prefix = spec.alternate && type != 'd' ? std::string{'0', type} : "";
  return lay_out_number(number < 0, prefix, std::move(digits), spec);
}

/// The type 'g', or no type but a precision. The latter keeps a digit after the point.
std::string general_digits(double number, int precision, const FormatSpec& spec) {
  precision = std::max(precision, 1);
  std::string digits = float_digits(number, std::chars_format::scientific, precision - 1);
  const int exponent = std::stoi(digits.substr(digits.find('e') + 1));
  const bool fixed = exponent >= -4 && exponent < precision - (spec.type == 0 ? 1 : 0);
  if (fixed) digits = float_digits(number, std::chars_format::fixed, precision - 1 - exponent);
  if (!spec.alternate && digits.find('.') != kNotFound) {
    const size_t end = std::min(digits.find('e'), digits.size());
    size_t kept = digits.find_last_not_of('0', end - 1) + 1;
    if (digits[kept - 1] == '.') kept = fixed && spec.type == 0 ? kept + 1 : kept - 1;
    digits.erase(kept, end - kept);
  }
  return digits;
}

std::string finite_digits(double number, const FormatSpec& spec) {
  constexpr size_t kMaxPrecision = 1100;
  if (spec.precision > kMaxPrecision) {
    throw error("a precision of more than {} digits is not supported", kMaxPrecision);
  }
  const int precision = static_cast<int>(spec.precision.value_or(6));
  std::string digits;
  if (is_among(spec.type, "fF%")) {
    digits = float_digits(number, std::chars_format::fixed, precision);
  } else if (is_among(spec.type, "eE")) {
    digits = float_digits(number, std::chars_format::scientific, precision);
  } else if (spec.type != 0 || spec.precision) {
    digits = general_digits(number, precision, spec);
  } else {
    digits = float_repr(number);
  }
  if (spec.alternate && digits.find('.') == kNotFound) {
    digits.insert(std::min(digits.find('e'), digits.size()), ".");
  }
  return digits;
}

Text format_float(const Value& value, const FormatSpec& spec) {
  if (spec.type != 0 && !is_among(spec.type, "eEfFgGn%")) refuse_format_type(value, spec.type);
  const double number = value.as_float() * (spec.type == '%' ? 100 : 1);
  const double size = std::abs(number);
  std::string digits = std::isfinite(size) ? finite_digits(size, spec) : float_repr(size);
  if (spec.type == '%') digits += '%';
  return lay_out_number(std::signbit(number) && !std::isnan(number), "",
                        in_case_of(spec.type, digits), spec);
}

Text format_text(const Value& value, const FormatSpec& spec) {
  if (spec.type != 0 && spec.type != 's') refuse_format_type(value, spec.type);
  if (spec.sign != 0 || spec.alternate || spec.grouping != 0 || spec.align == '=') {
    throw error("the format of a string has an option that is for numbers");
  }
  const Text& text = value.as_text();
  return align_text(text.slice(0, text.offset_of(spec.precision.value_or(kUnlimited))), spec, '<');
}

}  // namespace

size_t read_count(std::string_view text, size_t& offset) {
  size_t count = 0;
  const auto [end, status] =
      std::from_chars(text.data() + offset, text.data() + text.size(), count);
  if (status == std::errc::result_out_of_range) throw error("a number in a format is too large");
  Sandbox::spend(end - text.data() - offset);
  offset = end - text.data();
  return count;
}

FormatSpec parse_format_spec(const Text& text) {
  const std::string_view bytes = text.view();
  size_t offset = 0;
  const auto take = [&](std::string_view letters) {
    return offset < bytes.size() && is_among(bytes[offset], letters) ? bytes[offset++] : '\0';
  };
  FormatSpec spec;
  if (const size_t second = text.offset_of(1);
      second < bytes.size() && is_among(bytes[second], "<>^=")) {
    spec.fill = text.slice(0, second);
    offset = second;
  }
  spec.align = take("<>^=");
  spec.sign = take("+- ");
  spec.alternate = take("#") != 0;
  spec.zero_padded = take("0") != 0;
  spec.width = read_count(bytes, offset);
  spec.grouping = take(",_");
  if (take(".") != 0) spec.precision = read_count(bytes, offset);
  spec.type = take("bcdeEfFgGnosxX%");
  if (offset != bytes.size() || (spec.grouping == ',' && is_among(spec.type, "bcnoxX"))) {
    throw error("{} is not a valid format", describe(text));
  }
  return spec;
}

Text format_value(const Value& value, const FormatSpec& spec) {
  if (value.is_integer() && (spec.type == 0 || is_among(spec.type, "bcdnoxX"))) {
    return format_integer(value, spec);
  }
  return value.is_number() ? format_float(value, spec) : format_text(value, spec);
}

}  // namespace kbit::jinja
