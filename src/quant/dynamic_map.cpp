#include "quant/dynamic_map.h"

#include <cmath>

namespace kbit::quant {
namespace {

// End `j` of `count` equal intervals of [0.1, 1], to the bit as torch.linspace computes it.
float interval_end(int j, int count) {
  const float step = (1 - 0.1F) / static_cast<float>(count);
  return j < (count + 1) / 2 ? std::fma(step, static_cast<float>(j), 0.1F)
                             : std::fma(-step, static_cast<float>(count - j), 1.0F);
}

std::array<float, 256> dynamic_values(bool is_signed) {
  std::array<float, 256> values{};
  const size_t zero = is_signed ? 127 : 0;
  size_t away = 1;
  for (int decade = 0; decade <= 6; ++decade) {
    const int count = (is_signed ? 1 : 2) << decade;
    for (int j = 0; j < count; ++j, ++away) {
      const float centre = (interval_end(j, count) + interval_end(j + 1, count)) / 2;
      values[zero + away] = centre * static_cast<float>(std::pow(10.0, decade - 6));
      if (is_signed) values[zero - away] = -values[zero + away];
    }
  }
  values.back() = 1;
  return values;
}

}  // namespace

const DynamicMap& DynamicMap::signed_map() {
  static const DynamicMap map(dynamic_values(true));
  return map;
}

const DynamicMap& DynamicMap::unsigned_map() {
  static const DynamicMap map(dynamic_values(false));
  return map;
}

DynamicMap::DynamicMap(const std::array<float, 256>& values) : values_(values) {
  size_t code = 0;
  for (size_t point = 0; point < grid_.size(); ++point) {
    const float x = -1 + 2 * static_cast<float>(point) / 65535;
    while (code < 255 && x > (values_[code] + values_[code + 1]) / 2) ++code;
    grid_[point] = static_cast<std::uint8_t>(code);
  }
}

}  // namespace kbit::quant
