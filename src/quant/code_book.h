#pragma once

#include <cstdint>

#include "quant/storage.h"

namespace kbit::quant {

/// The sixteen values that a 4-bit code can stand for, as fractions of its block's scale.
struct CodeBook {
  float values[16];
  /// The codes, by ascending value.
  std::uint8_t ranked[16];
  /// The midpoints between neighbouring values. A weight's rank is the number of these that it
  /// exceeds.
  float thresholds[15];
};

const CodeBook& code_book(Storage storage);

}  // namespace kbit::quant
