#pragma once

#include <cstddef>

namespace kbit::text {

/// The bytes of a text from `begin` up to, but without, `end`.
struct ByteRange {
  size_t begin = 0;
  size_t end = 0;

  size_t size() const { return end - begin; }
};

}  // namespace kbit::text
