#include "model/formats/checkpoint_format.h"

#include <algorithm>
#include <vector>

namespace kbit {

QuantConfig CheckpointFormat::quant_config() const {
  // With an empty list of modules to skip, `declared_type` alone decides, for the head too.
  return {.quantization = Quantization{.storage = Storage::other, .double_quant = false},
          .skip_modules = std::vector<std::string>()};
}

bool CheckpointFormat::is_quantized(const TensorIndex& tensors, const std::string& name) const {
  return std::ranges::any_of(marker_suffixes(), [&](std::string_view suffix) {
    return tensors.contains(name + std::string(suffix));
  });
}

bool CheckpointFormat::has_quantized_modules(const TensorIndex& tensors) const {
  const std::span<const std::string_view> suffixes = marker_suffixes();
  return std::ranges::any_of(tensors, [&](const auto& entry) {
    return std::ranges::any_of(
        suffixes, [&](std::string_view suffix) { return entry.first.ends_with(suffix); });
  });
}

}  // namespace kbit
