#pragma once

#include <functional>
#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

#include "model/config.h"

namespace kbit {

inline constexpr std::string_view kFullAttention = "full_attention";
inline constexpr std::string_view kSlidingAttention = "sliding_attention";
/// A recurrent layer: gated DeltaNet or Mamba-2, by the family.
inline constexpr std::string_view kLinearAttention = "linear_attention";

/// Reads `layer_types`, which must give one of `supported` for each of `layers` layers. Without
/// that key, `fallback` gives the types. The older names `attention` and `mamba` are translated.
std::vector<std::string> read_layer_types(const Config& config, size_t layers,
                                          std::initializer_list<std::string_view> supported,
                                          const std::function<std::string_view(int)>& fallback);

}  // namespace kbit
