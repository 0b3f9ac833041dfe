#include "quant/double_quant.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/error.h"
#include "quant/dynamic_map.h"

namespace kbit::quant {

NestedScales double_quantize(std::span<const float> scales) {
  const DynamicMap& map = DynamicMap::signed_map();
  NestedScales nested{.codes = std::vector<std::uint8_t>(scales.size()), .map = map.values()};
  const double sum = std::accumulate(scales.begin(), scales.end(), 0.0);
  const auto offset = static_cast<float>(sum / static_cast<double>(scales.size()));
  nested.offset = offset;

  for (size_t first = 0; first < scales.size(); first += NestedScales::kGroup) {
    const auto group = scales.subspan(first, std::min(NestedScales::kGroup, scales.size() - first));
    float largest = 0;
    for (const float scale : group) largest = std::max(largest, std::fabs(scale - offset));
    nested.group_scales.push_back(largest);
    if (largest == 0) continue;
    const float inverse = 1 / largest;
    std::uint8_t* code = &nested.codes[first];
    for (const float scale : group) *code++ = map.encode((scale - offset) * inverse);
  }
  return nested;
}

void dequantize_scales(const NestedScales& nested, std::span<float> scales) {
  KBIT_CHECK(scales.size() == nested.codes.size());
  for (size_t i = 0; i < scales.size(); ++i) {
    scales[i] =
        nested.map[nested.codes[i]] * nested.group_scales[i / NestedScales::kGroup] + nested.offset;
  }
}

}  // namespace kbit::quant
