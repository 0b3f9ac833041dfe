// PEFT's LoraConfig, as adapter_config.json holds it.
#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "model/config.h"

namespace kbit {

inline constexpr const char* kAdapterConfigFile = "adapter_config.json";

/// Selects modules by the suffixes of their paths, or by one regular expression for the whole path.
struct ModuleChoice {
  std::vector<std::string> names;
  std::optional<std::string> regex;

  bool is_all_linear() const;
};

/// Values for the modules that regular expressions match. The first match wins.
template <class T>
using ByPattern = std::vector<std::pair<std::string, T>>;

enum class TrainedBiases { none, lora_only, all };

struct LoraConfig {
  /// Refuses by name whatever may change the arithmetic in a way that kbit lacks.
  static LoraConfig read(const Config& file);
  Json to_json() const;

  /// This limit is far above any useful rank, and keeps sizes from overflowing.
  static constexpr int kMaxRank = 1 << 16;

  int r = 8;
  float alpha = 8;
  float dropout = 0;
  bool use_rslora = false;
  bool use_dora = false;
  bool lora_bias = false;
  /// Whether the base's matrices are stored transposed. It changes nothing but PEFT's warnings.
  bool fan_in_fan_out = false;
  TrainedBiases bias = TrainedBiases::none;
  ModuleChoice target_modules;
  ModuleChoice exclude_modules;
  std::vector<std::string> target_parameters;
  /// An empty list means all layers.
  std::vector<int> layers_to_transform;
  std::vector<std::string> layers_pattern;
  ByPattern<int> rank_pattern;
  ByPattern<float> alpha_pattern;
  std::vector<std::string> modules_to_save;
  /// Token ids by the suffix of a module's path. An empty suffix means the embedding.
  std::vector<std::pair<std::string, std::vector<int>>> trainable_tokens;
  /// Read, but never written: a plan lists both modules of a tied pair instead.
  bool ensure_weight_tying = false;
  /// Whether the `task_type` is SEQ_CLS. It is not read: a plan sets it if it has a score head.
  bool is_for_sequence_classification = false;
};

}  // namespace kbit
