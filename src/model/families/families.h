#pragma once

#include <map>
#include <string>
#include <string_view>

#include "model/config.h"
#include "nn/spec.h"

namespace kbit {

// Far above any real model, and low enough that no size computed from a config overflows.
inline constexpr int kMostLayers = 4096;
inline constexpr int kMostHeads = 4096;
inline constexpr int kMostHeadDim = 4096;

/// Where a checkpoint keeps each module. `{}` stands for the layer's number.
using ModuleNames = std::map<Role, std::string_view>;

/// All that sets one kind of model apart from the others.
struct Family {
  std::string_view model_type;
  /// The class name that marks a language model of this type, as against a classifier.
  std::string_view architecture;
  const ModuleNames& module_names;
  DecoderSpec (*describe)(const Config& config);

  std::string name_of(ModuleId module) const;
};

/// Throws if the config is of a kind that is not supported.
const Family& family_of(const Config& config);

extern const Family kLlama;

}  // namespace kbit
