// Codes of 2 to 8 bits, packed without gaps from the least significant bit of little-endian words
// on. Code i takes the bits from i·bits on, so the low nibble of a byte is an even 4-bit code.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "base/arithmetic.h"

namespace kbit {

/// The number of 32-bit words that hold `count` codes.
constexpr std::int64_t packed_words(std::int64_t count, int bits) {
  return divide_up(count * bits, 32);
}

/// The words need not be aligned.
inline std::uint32_t word_at(const std::byte* words, std::int64_t index) {
  std::uint32_t word = 0;
  std::memcpy(&word, words + 4 * index, 4);
  return word;
}

/// One code of a stream whose words lie `stride` words apart.
inline int code_at(const std::byte* words, int bits, std::int64_t index, std::int64_t stride = 1) {
  const std::int64_t word = index * bits / 32;
  const auto shift = static_cast<int>(index * bits % 32);
  std::uint32_t code = word_at(words, word * stride) >> shift;
  if (shift + bits > 32) code |= word_at(words, (word + 1) * stride) << (32 - shift);
  return static_cast<int>(code & ((1U << bits) - 1));
}

/// Writes the first `count` codes of a stream, one in each byte.
void unpack_codes(const std::byte* packed, int bits, std::int64_t count, std::uint8_t* codes);

}  // namespace kbit
