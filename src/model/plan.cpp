#include "model/plan.h"

#include <set>

#include <fmt/format.h>

namespace kbit {
namespace {

std::optional<DType> declared_dtype(const Config& config) {
  const std::string key = config.has("dtype") ? "dtype" : "torch_dtype";
  const auto name = config.get<std::string>(key);
  if (!name || name == "auto") return std::nullopt;
  const std::optional<DType> dtype = dtype_named(*name);
  if (!dtype || !is_weight_type(*dtype))
    throw config.bad_value(key, "float32, bfloat16 or float16");
  return dtype;
}

DType first_weight_type(const TensorIndex& tensors) {
  for (const auto& [name, tensor] : tensors) {
    if (is_weight_type(tensor.dtype)) return tensor.dtype;
  }
  return DType::bfloat16;
}

/// Hands out a checkpoint's tensors, checked, and remembers which were asked for.
class TensorClaims {
 public:
  explicit TensorClaims(const TensorIndex& tensors) : tensors_(tensors) {}

  bool has(const std::string& name) const { return tensors_.contains(name); }

  const StoredTensor& claim(const std::string& name, const std::vector<std::int64_t>& shape) {
    const auto found = tensors_.find(name);
    if (found == tensors_.end()) {
      throw error("the checkpoint has no tensor {}, which its config.json calls for", name)
          .cure("check that the config and the weights are of the same model");
    }
    const StoredTensor& tensor = found->second;
    if (!is_weight_type(tensor.dtype)) {
      throw error("tensor {} in {} is {}", name, tensor.path.string(), name_of(tensor.dtype))
          .cure("use a checkpoint in float32, bfloat16 or float16");
    }
    if (tensor.shape != shape) {
      throw error("tensor {} in {} has shape [{}], but config.json implies [{}]", name,
                  tensor.path.string(), fmt::join(tensor.shape, ", "), fmt::join(shape, ", "))
          .cure("check that the config and the weights are of the same model");
    }
    claimed_.insert(name);
    return tensor;
  }

  std::vector<std::string> unclaimed() const {
    std::vector<std::string> names;
    for (const auto& [name, tensor] : tensors_) {
      // Old checkpoints store the rotary frequencies, which follow from the config.
      if (!claimed_.contains(name) && !name.ends_with(".inv_freq")) names.push_back(name);
    }
    return names;
  }

 private:
  const TensorIndex& tensors_;
  std::set<std::string> claimed_;
};

}  // namespace

Architecture::Architecture(const Config& config)
    : family(family_of(config)), spec(family.describe(config)), dtype(declared_dtype(config)) {
  if (config.has("quantization_config")) {
    const Config quantization = config.section("quantization_config");
    throw error("{} describes a checkpoint already quantized with {}, which is not supported",
                config.origin(),
                quantization.get<std::string>("quant_method").value_or("bitsandbytes"))
        .cure("load the unquantized model, which kbit quantizes as it loads");
  }
}

std::int64_t LoadPlan::parameters() const {
  std::int64_t count = 0;
  for (const ModulePlan& module : modules) {
    if (!module.tied)
      count += module.spec.rows * (module.spec.cols + (module.spec.has_bias ? 1 : 0));
  }
  return count;
}

bool LoadPlan::stays_mapped(const ModulePlan& module) const {
  return module.spec.kind == ModuleKind::table && module.weight &&
         (module.weight->dtype == dtype || dtype == DType::float32);
}

LoadPlan make_plan(const Architecture& architecture, const TensorIndex& tensors,
                   const Policy& policy) {
  const Family& family = architecture.family;
  LoadPlan plan{
      .family = std::string(family.model_type),
      .spec = architecture.spec,
      .dtype = policy.dtype().value_or(architecture.dtype.value_or(first_weight_type(tensors))),
      .compute = policy.compute(),
      .double_quant = policy.double_quant()};
  TensorClaims claims(tensors);

  for (const ModuleSpec& spec : modules_of(plan.spec)) {
    const Role role = spec.id.role;
    const StorageChoice choice = policy.choose(spec, plan.dtype);
    ModulePlan module{.spec = spec,
                      .name = family.name_of(spec.id),
                      .format = {.rows = spec.rows,
                                 .cols = spec.cols,
                                 .storage = choice.storage,
                                 .compute = plan.compute,
                                 .may_round = role == Role::head && policy.quant().has_value()},
                      .reason = std::string(choice.reason)};

    // A tied pair is saved under either name. Where both are there, each keeps its own.
    std::string weight = module.name + ".weight";
    if (plan.spec.tied_head && (role == Role::head || role == Role::embedding)) {
      const Role other = role == Role::head ? Role::embedding : Role::head;
      const std::string twin = family.name_of({other}) + ".weight";
      module.tied = !claims.has(weight) && (claims.has(twin) || role == Role::head);
      if (module.tied) weight = twin;
    }
    if (!policy.dummy_weights()) {
      const bool is_vector = spec.kind == ModuleKind::norm;
      module.weight = claims.claim(
          weight, is_vector ? std::vector{spec.cols} : std::vector{spec.rows, spec.cols});
      if (spec.has_bias) module.bias = claims.claim(module.name + ".bias", {spec.rows});
    }
    plan.modules.push_back(std::move(module));
  }
  plan.unused = claims.unclaimed();
  return plan;
}

}  // namespace kbit
