#pragma once

#include <cstddef>

namespace kbit::text {

/// The half-open range [begin, end) of the bytes of a text.
struct ByteRange {
  size_t begin = 0;
  size_t end = 0;

  size_t size() const { return end - begin; }
};

}  // namespace kbit::text
