#include "text/jinja/values/numbers.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "base/error.h"
#include "base/strings.h"
#include "text/jinja/values/text_operations.h"

namespace kbit::jinja {
namespace {

[[noreturn]] void refuse_large_integer() {
  throw error("integers of more than 128 bits are not supported");
}

struct Numeral {
  bool negative = false;
  /// The digits, in lower case.
  std::string digits;
};

Numeral read_numeral(std::string_view text) {
  Sandbox::spend(text.size());
  text = text.substr(0, trailing_space(text));
  text.remove_prefix(skip_space(text, 0));
  const bool negative = text.starts_with('-');
  if (negative || text.starts_with('+')) text.remove_prefix(1);
  return {.negative = negative, .digits = ascii_lower(text)};
}

/// Returns 36 or more for a character that is not a digit in any base.
int digit_value(char digit) {
  if (digit >= '0' && digit <= '9') return digit - '0';
  return digit >= 'a' && digit <= 'z' ? digit - 'a' + 10 : 36;
}

/// Removes underscores, and says whether each stood between two digits.
bool remove_underscores(std::string& digits, int base) {
  for (size_t at = digits.find('_'); at != kNotFound; at = digits.find('_', at + 1)) {
    if (at == 0 || digit_value(digits[at - 1]) >= base || digit_value(digits[at + 1]) >= base) {
      return false;
    }
  }
  std::erase(digits, '_');
  return true;
}

int base_of_prefix(std::string_view digits) {
  if (digits.starts_with("0x")) return 16;
  if (digits.starts_with("0o")) return 8;
  return digits.starts_with("0b") ? 2 : 0;
}

}  // namespace

std::optional<Integer> parse_integer(std::string_view text, int base) {
  auto [negative, digits] = read_numeral(text);
  if (const int named = base_of_prefix(digits); named != 0 && (base == 0 || base == named)) {
    base = named;
    digits.erase(0, digits[2] == '_' ? 3 : 2);
  }
  if (base == 0) base = 10;
  if (base < 2 || base > 36 || digits.empty() || !remove_underscores(digits, base) ||
      std::ranges::any_of(digits, [&](char digit) { return digit_value(digit) >= base; })) {
    return std::nullopt;
  }
  Integer number = 0;
  for (const char digit : digits) {
    number = checked_add(checked_multiply(number, base), digit_value(digit));
  }
  return negative ? -number : number;
}

std::optional<double> parse_float(std::string_view text) {
  auto [negative, digits] = read_numeral(text);
  if (!remove_underscores(digits, 10) || digits.starts_with('-') || digits.ends_with(')')) {
    return std::nullopt;
  }
  double number = 0;
  const char* const end = digits.data() + digits.size();
  const auto [stop, status] = std::from_chars(digits.data(), end, number);
  if (stop != end || status == std::errc::invalid_argument) return std::nullopt;
  if (status == std::errc::result_out_of_range) {
    const bool tiny =
        digits.find("e-") != kNotFound ||
        (digits.find('e') == kNotFound && digits.find_first_not_of('0') == digits.find('.'));
    number = tiny ? 0 : std::numeric_limits<double>::infinity();
  }
  return negative ? -number : number;
}

Integer truncate_to_integer(double number) {
  if (!std::isfinite(number)) throw error("{} cannot be made an integer", number);
  if (std::abs(number) >= 0x1p127) refuse_large_integer();
  return static_cast<Integer>(number);
}

std::string float_repr(double number) {
  if (std::isnan(number)) return "nan";
  std::string text = fmt::format("{}", number);
  if (text.find_first_not_of("-0123456789") == kNotFound) text += ".0";
  return text;
}

std::string float_digits(double number, std::chars_format format, int precision) {
  constexpr size_t kLongestWholePart = 320;
  std::string text(kLongestWholePart + precision, '\0');
  Sandbox::spend(text.size() / 16);
  const char* const end =
      std::to_chars(text.data(), text.data() + text.size(), number, format, precision).ptr;
  text.resize(end - text.data());
  return text;
}

Integer checked_add(Integer left, Integer right) {
  Integer result = 0;
  if (__builtin_add_overflow(left, right, &result)) refuse_large_integer();
  return result;
}

Integer checked_subtract(Integer left, Integer right) {
  Integer result = 0;
  if (__builtin_sub_overflow(left, right, &result)) refuse_large_integer();
  return result;
}

Integer checked_multiply(Integer left, Integer right) {
  Integer result = 0;
  if (__builtin_mul_overflow(left, right, &result)) refuse_large_integer();
  return result;
}

}  // namespace kbit::jinja
