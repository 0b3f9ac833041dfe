#include "base/byte_size.h"

#include <algorithm>
#include <cmath>

#include "base/strings.h"

namespace kbit {
namespace {

std::optional<double> bytes_in(std::string_view unit) {
  if (unit.ends_with('b')) unit.remove_suffix(1);
  if (unit.empty()) return 1;
  const size_t prefix = std::string_view("kmgt").find(unit.front());
  const bool binary = unit.substr(1) == "i";
  if (prefix == std::string_view::npos || (unit.size() > 1 && !binary)) return {};
  return std::pow(binary ? 1024.0 : 1000.0, prefix + 1);
}

}  // namespace

std::optional<std::uint64_t> parse_byte_size(std::string_view text) {
  const std::string lower = ascii_lower(trim(text));
  const size_t digits = std::min(lower.find_first_not_of("0123456789."), lower.size());
  const double count = to_number<double>(lower.substr(0, digits)).value_or(0);
  const double bytes = count * bytes_in(trim(lower.substr(digits))).value_or(0);
  if (bytes < 1 || bytes >= 0x1p63) return {};
  return static_cast<std::uint64_t>(bytes);
}

}  // namespace kbit
