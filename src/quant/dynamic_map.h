#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

namespace kbit::quant {

/// bitsandbytes' 8-bit code books: 256 ascending values in [-1, 1] or [0, 1], denser towards zero.
class DynamicMap {
 public:
  static const DynamicMap& signed_map();
  static const DynamicMap& unsigned_map();
  /// Takes any other code book. Its values must not descend.
  explicit DynamicMap(const std::array<float, 256>& values);

  const std::array<float, 256>& values() const { return values_; }
  /// The code for each point of the grid that `encode` uses.
  const std::array<std::uint8_t, 65536>& grid() const { return grid_; }

  /// The code for `x` in [-1, 1]. As in bitsandbytes on a CPU, `x` is first rounded to a grid of
  /// 65,536 points, so the entry is not always the nearest one.
  std::uint8_t encode(float x) const {
    const float point = (x + 1) * 32767.5F + 0.5F;
    return grid_[static_cast<size_t>(std::min(65535.0F, std::max(0.0F, point)))];
  }

 private:
  std::array<float, 256> values_{};
  std::array<std::uint8_t, 65536> grid_{};
};

}  // namespace kbit::quant
