// LoRA adapters under PEFT's names, and in its files.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "formats/repository.h"
#include "model/plan.h"
#include "nn/adapter.h"

namespace kbit {

/// The keys of PEFT's LoraConfig that a new adapter is made from.
struct LoraSettings {
  int r = 16;
  float alpha = 32;
  float dropout = 0;
  std::vector<std::string> target_modules{"all-linear"};
  std::vector<std::string> modules_to_save;
  bool use_rslora = false;
  bool use_dora = false;
  std::vector<std::pair<std::string, int>> rank_pattern;
  std::vector<std::pair<std::string, float>> alpha_pattern;
};

/// Which modules of a model an adapter changes, and how. It needs no weights, and whatever can be
/// wrong with an adapter is found in making it.
struct AdapterPlan {
  static AdapterPlan fresh(const LoadPlan& model, const LoraSettings& settings);
  static AdapterPlan saved(const LoadPlan& model, const Repository& adapter);

  /// The size of each tensor that training would change.
  std::vector<std::int64_t> parameter_sizes() const;
  /// Whether it changes the module.
  bool adapts(ModuleId module) const;
};

/// What an adapter records of the model that it was trained on.
struct AdapterBase {
  std::string name;
  std::string revision;
};

struct NamedParameter {
  /// Unique, and stable from run to run.
  std::string name;
  Value value;
  /// Whether Trainer applies weight decay to it.
  bool decays = true;
  /// Embedding tables keep 32-bit state under an 8-bit optimizer.
  bool is_table = false;
};

/// An adapter on a device.
class PeftAdapter {
 public:
  /// `seed` starts a fresh adapter. If `is_trained`, every parameter has a gradient of zeros.
  PeftAdapter(const AdapterPlan& plan, const LoadPlan& model, Backend& backend, bool is_trained,
              std::uint64_t seed);

  /// For Decoder::use.
  const std::shared_ptr<Adapter>& modules() const;
  /// They share their tensors with `modules()`.
  std::span<const NamedParameter> parameters() const;

  /// Writes adapter_config.json and adapter_model.safetensors, each whole or not at all, and the
  /// same bytes for the same values.
  void save(const fs::path& folder, const AdapterBase& base) const;
  /// Takes the values from a folder that `save` wrote. Throws, having changed nothing, if it
  /// cannot.
  void restore(const fs::path& folder);
};

}  // namespace kbit
