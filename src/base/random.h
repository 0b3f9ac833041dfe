#pragma once

#include <cstdint>

namespace kbit {

/// SplitMix64's output function, which maps consecutive inputs to unrelated outputs.
constexpr std::uint64_t mix_bits(std::uint64_t x) {
  x += 0x9E3779B97F4A7C15;
  x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
  x = (x ^ x >> 27) * 0x94D049BB133111EB;
  return x ^ x >> 31;
}

/// A seeded random number generator whose output does not depend on the standard library.
class Random {
 public:
  explicit Random(std::uint64_t seed) : state_(mix_bits(seed)) {}

  std::uint64_t bits() { return mix_bits(state_++); }
  std::int64_t below(std::int64_t limit) { return static_cast<std::int64_t>(bits() % limit); }

  /// Returns an approximately standard normal value, as the sum of four uniform ones.
  float normal() {
    const std::uint64_t x = bits();
    const auto sum = (x & 0xFFFF) + (x >> 16 & 0xFFFF) + (x >> 32 & 0xFFFF) + (x >> 48);
    return static_cast<float>(static_cast<int>(sum) - 2 * 0xFFFF) * (1 / 37837.2F);
  }

 private:
  std::uint64_t state_;
};

}  // namespace kbit
