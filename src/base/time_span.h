#pragma once

#include <cmath>
#include <string>

#include <fmt/core.h>

namespace kbit {

/// Formats a duration: "45 s", "12 min", "3 h 20 min".
inline std::string time_span(double seconds) {
  const long whole = std::lround(seconds);
  if (whole < 100) return fmt::format("{} s", whole);
  const long minutes = (whole + 30) / 60;
  if (minutes < 100) return fmt::format("{} min", minutes);
  return fmt::format("{} h {} min", minutes / 60, minutes % 60);
}

}  // namespace kbit
