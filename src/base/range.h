#pragma once

#include <cstdint>

namespace kbit {

/// A range of consecutive indices.
struct Range {
  std::int64_t first = 0;
  std::int64_t count = 0;

  std::int64_t end() const { return first + count; }
  bool operator==(const Range&) const = default;
};

}  // namespace kbit
