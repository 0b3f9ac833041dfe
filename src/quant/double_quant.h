// Double quantization: the scales of a 4-bit matrix, themselves stored in 8 bits.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

namespace kbit::quant {

/// Scale i is `map[codes[i]] * group_scales[i / kGroup] + offset`.
struct NestedScales {
  static constexpr size_t kGroup = 256;

  std::vector<std::uint8_t> codes;
  std::vector<float> group_scales;
  std::array<float, 256> map{};
  float offset = 0;
};

/// `scales` must be those of a whole matrix, since the offset is their mean.
NestedScales double_quantize(std::span<const float> scales);
void dequantize_scales(const NestedScales& nested, std::span<float> scales);

}  // namespace kbit::quant
