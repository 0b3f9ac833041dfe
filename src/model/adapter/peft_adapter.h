// LoRA adapters under PEFT's names, and in its files.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "formats/repository.h"
#include "model/adapter/adapter_base.h"
#include "model/adapter/adapter_tensor.h"
#include "model/adapter/lora_config.h"
#include "model/loading/plan.h"
#include "nn/adapter.h"

namespace kbit {

/// The keys of PEFT's LoraConfig that a new adapter is made from.
struct LoraSettings {
  int r = 16;
  float alpha = 32;
  float dropout = 0;
  /// Suffixes of module paths, or a single entry that is "all-linear" or a regular expression.
  std::vector<std::string> target_modules{"all-linear"};
  std::vector<std::string> modules_to_save;
  bool use_rslora = false;
  bool use_dora = false;
  ByPattern<int> rank_pattern;
  ByPattern<float> alpha_pattern;
  /// Suffixes of the names of stacked experts and of routers.
  std::vector<std::string> target_parameters;
};

/// Which modules of a model an adapter changes, and how. Making the plan needs no weights, and
/// finds every mismatch between the adapter and the model.
struct AdapterPlan {
  static AdapterPlan fresh(const LoadPlan& model, const LoraSettings& settings);
  static AdapterPlan saved(const LoadPlan& model, const Repository& adapter);

  /// The size of each tensor that training would change.
  std::vector<std::int64_t> parameter_sizes() const;
  /// Identifies a saved adapter by its values, wherever it lies.
  std::string digest() const;
  /// The adapter's memory on a device when it is not being trained.
  std::uint64_t resident_bytes() const;

  LoraConfig config;
  std::vector<AdapterTensor> tensors;
  /// Warnings about settings and tensors that have no effect.
  std::vector<std::string> warnings;
};

struct NamedParameter {
  /// Unique, and stable from run to run.
  std::string name;
  Value value;
  /// Whether weight decay applies, as in transformers' Trainer.
  bool decays = true;
  /// Embedding tables keep 32-bit state under an 8-bit optimizer.
  bool is_table = false;
  /// Whether LoRA+ raises the learning rate. As in PEFT, it does for B matrices and for vectors.
  bool has_loraplus_rate = false;
};

/// An adapter on a device.
class PeftAdapter {
 public:
  /// `seed` initializes a new adapter. If `is_trained`, every parameter gets a gradient of zeros.
  PeftAdapter(const AdapterPlan& plan, const LoadPlan& model, Backend& backend, bool is_trained,
              std::uint64_t seed);

  /// For Decoder::prepare, and for batches to name.
  const std::shared_ptr<Adapter>& modules() const { return modules_; }
  /// The parameters alias the tensors of `modules()`, where each expert has a slice of its stack.
  /// So values and gradients must be changed in place.
  std::span<const NamedParameter> parameters() const { return parameters_; }

  /// Writes PEFT's two files and that of `base`, each whole or not at all, and the same bytes
  /// for the same values.
  void save(const fs::path& folder, const AdapterBase& base) const;
  /// Takes the values from a folder that `save` wrote. Throws, having changed nothing, if it
  /// cannot.
  void restore(const fs::path& folder);

 private:
  LoraConfig config_;
  std::vector<AdapterTensor> tensors_;
  /// One for each of `tensors_`, and absent for those that are in the base.
  std::vector<Tensor> values_;
  std::shared_ptr<Adapter> modules_;
  std::vector<NamedParameter> parameters_;
};

}  // namespace kbit
