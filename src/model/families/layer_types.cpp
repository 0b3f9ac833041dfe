#include "model/families/layer_types.h"

#include <algorithm>

#include <fmt/format.h>
#include <fmt/ranges.h>

namespace kbit {

std::vector<std::string> read_layer_types(const Config& config, size_t layers,
                                          std::initializer_list<std::string_view> supported,
                                          const std::function<std::string_view(int)>& fallback) {
  const auto listed = config.get<std::vector<std::string>>("layer_types");
  if (listed && listed->size() != layers)
    throw config.bad_value("layer_types", fmt::format("a list of {} types", layers));
  std::vector<std::string> types;
  for (int i = 0; i < static_cast<int>(layers); ++i) {
    const std::string_view written = listed ? std::string_view((*listed)[i]) : fallback(i);
    std::string_view type = written;
    if (written == "attention") type = kFullAttention;
    if (written == "mamba") type = kLinearAttention;
    if (std::ranges::count(supported, type) == 0) {
      throw error("the layer type '{}' in {} is not supported", written, config.origin())
          .cure("choose a model with only these types: {}", fmt::join(supported, ", "));
    }
    types.emplace_back(type);
  }
  return types;
}

}  // namespace kbit
