// Loading is a plan, then a stream. Whatever can be wrong without reading weights is found here.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "formats/safetensors.h"
#include "model/config.h"
#include "model/families/families.h"
#include "model/policy.h"
#include "nn/spec.h"

namespace kbit {

using TensorIndex = std::map<std::string, StoredTensor>;

/// What a config says, which can be checked before any weights are fetched.
struct Architecture {
  explicit Architecture(const Config& config);

  const Family& family;
  DecoderSpec spec;
  /// The type that the checkpoint declares.
  std::optional<DType> dtype;
};

struct ModulePlan {
  ModuleSpec spec;
  /// Its path in the checkpoint.
  std::string name;
  /// Absent for dummy weights, and for a bias that the module lacks.
  std::optional<StoredTensor> weight;
  std::optional<StoredTensor> bias;
  MatrixFormat format;
  std::string reason;
  /// Whether the weight is another module's too.
  bool tied = false;
};

struct LoadPlan {
  std::string family;
  DecoderSpec spec;
  /// The type that weights are cast to before anything else.
  DType dtype;
  Compute compute;
  bool double_quant;
  std::vector<ModulePlan> modules;
  /// Tensors of the checkpoint that no module reads.
  std::vector<std::string> unused;

  std::int64_t parameters() const;
  /// Whether the module is a table that can be read from its file, since casting changes no value.
  bool stays_mapped(const ModulePlan& module) const;
};

/// `tensors` is not read if the policy asks for dummy weights.
LoadPlan make_plan(const Architecture& architecture, const TensorIndex& tensors,
                   const Policy& policy);

}  // namespace kbit
