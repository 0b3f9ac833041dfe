// Small helpers for text that users type and read.
#pragma once

#include <charconv>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace kbit {

/// Formats a size with three digits, in powers of 1000: "271 MB", "1.71 GB".
std::string format_bytes(std::uint64_t bytes);
/// Formats a count with its noun: "1 token", "2 tokens".
std::string counted(std::int64_t count, std::string_view noun);
std::string ascii_lower(std::string_view text);
/// Removes ASCII white space from both ends.
std::string_view trim(std::string_view text);
/// `old` must not be empty.
std::string replace_all(std::string_view text, std::string_view old, std::string_view replacement);
/// Lists up to four names: "a, b, c, d and 3 more".
std::string first_few(std::span<const std::string> names);
/// Returns the candidate that `word` is most likely a misspelling of, if any is close.
std::optional<std::string> nearest(std::string_view word, std::span<const std::string> candidates);

/// Parses all of `text` as a decimal number. Returns nothing if it is not one, or does not fit.
template <class Number>
std::optional<Number> to_number(std::string_view text) {
  Number number{};
  const char* const end = text.data() + text.size();
  const auto [stop, status] = std::from_chars(std::to_address(text.begin()), end, number);
  if (status != std::errc() || stop != end) return std::nullopt;
  return number;
}

inline std::string_view as_chars(std::span<const std::byte> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

}  // namespace kbit
