#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace kbit {

inline constexpr std::string_view kByteSizeExamples = "a size such as 500MB, 4GB or 4GiB";

/// Parses a size of at least one byte, with an optional unit: 4GB is 4 * 1000^3, and 4GiB is 4 *
/// 1024^3.
std::optional<std::uint64_t> parse_byte_size(std::string_view text);

}  // namespace kbit
