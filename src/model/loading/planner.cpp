// Makes a LoadPlan: finds the tensors of each module, and chooses how to store it.
#include <algorithm>
#include <array>
#include <iterator>
#include <set>

#include <fmt/format.h>

#include "base/message.h"
#include "base/strings.h"
#include "model/formats/stacked_experts.h"
#include "model/loading/group_size.h"
#include "model/loading/plan.h"

namespace kbit {
namespace {

/// Old checkpoints store RoPE's tables, and TRL's PPO leaves its value head beside the model.
constexpr auto kUnusedTensors = std::to_array<std::string_view>(
    {".inv_freq", ".cos_cached", ".sin_cached", "v_head.summary.weight", "v_head.summary.bias"});

/// The format of the modules that are quantized in the checkpoint, or null if none is.
std::shared_ptr<const CheckpointFormat> format_in_use(const Architecture& architecture,
                                                      const TensorIndex* tensors) {
  if (tensors == nullptr) return architecture.format;
  const auto format = architecture.format ? architecture.format : undeclared_bitsandbytes_format();
  return format->has_quantized_modules(*tensors) ? format : nullptr;
}

/// The index with a tensor of its own for each module, or nothing if it is that already.
std::optional<TensorIndex> normalized_index(const Architecture& architecture,
                                            const TensorIndex* tensors) {
  if (tensors == nullptr) return std::nullopt;
  std::optional<TensorIndex> index;
  if (architecture.format)
    architecture.format->normalize(index.emplace(*tensors), architecture.family, architecture.spec);
  std::optional<TensorIndex> unstacked =
      unstack_experts(index ? *index : *tensors, architecture.family, architecture.spec);
  return unstacked ? std::move(unstacked) : std::move(index);
}

class Planner {
 public:
  Planner(const Architecture& architecture, const TensorIndex* tensors, const QuantPolicy& asked,
          StoredModules stored)
      : architecture_(architecture),
        normalized_(normalized_index(architecture, tensors)),
        tensors_(normalized_ ? &*normalized_ : tensors),
        asked_(asked),
        format_(format_in_use(architecture, tensors_)),
        already_quantized_(format_ && stored == StoredModules::keep),
        policy_(already_quantized_ ? asked.under(architecture.quantized.value_or(QuantConfig()))
                                   : asked),
        plan_{.family = &architecture.family,
              .spec = architecture.spec,
              .dtype = choose_dtype(),
              .compute = asked.compute(),
              .format = format_,
              .merged_base = architecture.merged_base} {
    if (tensors_ != nullptr) claims_.emplace(*tensors_);
  }

  LoadPlan run() {
    list_modules();
    for (ModulePlan& module : plan_.modules) {
      find_tensors(module);
      choose_storage(module);
    }
    if (!already_quantized_) settle_group_size(plan_, asked_.asked_block_size());
    summarize_quantization();
    ModulePlan& head = plan_.modules.back();
    head.format.may_quantize =
        plan_.quantization && !head.kept_in_fp32 && !is_score_head(head.spec);
    add_warnings();
    if (claims_) sort_unclaimed();
    return std::move(plan_);
  }

 private:
  Choice<DType> choose_dtype() const {
    if (const auto dtype = asked_.dtype()) return {*dtype, spell_options("--dtype")};
    if (architecture_.dtype) return {*architecture_.dtype, "the checkpoint's"};
    if (tensors_ != nullptr) {
      for (const auto& [name, tensor] : *tensors_) {
        if (name.ends_with(".weight") && is_weight_type(tensor.dtype)) {
          return {tensor.dtype, "the checkpoint's"};
        }
      }
    }
    return {DType::bfloat16, "the default"};
  }

  bool is_score_head(const ModuleSpec& spec) const {
    return plan_.spec.head.labels != 0 && spec.id.name == ModuleName::head;
  }

  bool has_new_head() const { return architecture_.score_head && architecture_.score_head->is_new; }

  /// Whether a tensor belongs to a head that the model's score head has taken the place of, or that
  /// an embedding model has no use for.
  bool is_in_replaced_head(const std::string& tensor) const {
    return plan_.spec.head.labels != 0 &&
           (lies_within(tensor, architecture_.family.name_of({ModuleName::head})) ||
            (has_new_head() && lies_within(tensor, kScoreHeadPath)));
  }

  bool is_stored_quantized(const std::string& name, ModuleKind kind) const {
    return tensors_ != nullptr && format_ &&
           (kind == ModuleKind::linear || kind == ModuleKind::embedding) &&
           format_->is_quantized(*tensors_, name);
  }

  bool is_stored(const std::string& name, ModuleKind kind) const {
    return tensors_ != nullptr &&
           (tensors_->contains(weight_name_of(name, kind)) || is_stored_quantized(name, kind));
  }

  /// The alias of a module's path that the checkpoint uses.
  std::string stored_name(const std::string& path, ModuleKind kind) const {
    if (!claims_ || is_stored(path, kind)) return path;
    for (const std::string& name : architecture_.family.aliases_of(path)) {
      if (is_stored(name, kind)) return name;
    }
    return path;
  }

  void list_modules() {
    const Family& family = architecture_.family;
    std::set<ModuleId> ids;
    const std::vector<ModuleSpec> specs = modules_of(plan_.spec);
    plan_.modules.reserve(specs.size());
    for (const ModuleSpec& spec : specs) {
      // This fails if two blocks of a layer use the same number for a ModuleName.
      KBIT_CHECK(ids.insert(spec.id).second);
      std::string path = is_score_head(spec) ? kScoreHeadPath : family.name_of(spec.id);
      if (!plan_.modules.empty() && plan_.modules.back().path == path) {
        plan_.modules.back().spec.rows += spec.rows;
        plan_.modules.back().parts.push_back(spec);
        continue;
      }
      plan_.modules.push_back({.spec = spec,
                               .parts = {spec},
                               .name = stored_name(path, spec.kind),
                               .path = std::move(path),
                               .transposed = family.transposed && spec.kind == ModuleKind::linear &&
                                             spec.id.layer >= 0});
    }
  }

  /// Sets aside the tensors that the family knows. Any other means that the config describes
  /// another network than the one that was saved.
  void sort_unclaimed() {
    const Family& family = architecture_.family;
    std::vector<std::string> unknown;
    for (const std::string& name : claims_->unclaimed()) {
      const auto ends = [&](std::string_view suffix) { return name.ends_with(suffix); };
      if (std::ranges::any_of(kUnusedTensors, ends) || is_in_replaced_head(name)) continue;
      if (const std::string_view tower = family.tower_of(name); !tower.empty()) {
        plan_.towers[std::string(tower)][name] = claims_->claim(name);
      } else if (family.is_in_mtp(name, plan_.spec)) {
        plan_.mtp[name] = claims_->claim(name);
      } else if (!family.is_unused(name)) {
        unknown.push_back(name);
      }
    }
    // A copy of quantized layers would be unreadable in a checkpoint of another format.
    if (plan_.has_quantized_modules(plan_.mtp)) plan_.mtp.clear();
    if (unknown.empty()) return;
    throw error("config.json has no use for the checkpoint's tensors {}", first_few(unknown))
        .cure(
            "check that the config, such as its num_hidden_layers and attention_bias, is the one "
            "that these weights were saved with");
  }

  void find_tensors(ModulePlan& module) {
    const ModuleSpec& spec = module.spec;
    const ModuleName name = spec.id.name;
    module.is_new = is_score_head(spec) && has_new_head();
    module.is_placeholder = is_score_head(spec) && architecture_.is_embedding_model();
    if (module.is_new || module.is_placeholder) return;

    // A tied pair is saved under either name. Where both are there, they may differ.
    std::string owner = module.name;
    if (plan_.spec.head.tied && (name == ModuleName::head || name == ModuleName::embedding)) {
      const ModuleName other = name == ModuleName::head ? ModuleName::embedding : ModuleName::head;
      const std::string partner = stored_name(architecture_.family.name_of({other}), spec.kind);
      module.tied = !is_stored(owner, spec.kind) &&
                    (is_stored(partner, spec.kind) || name == ModuleName::head);
      if (module.tied) owner = partner;
    } else if (plan_.spec.head.labels != 0 && name == ModuleName::embedding &&
               !is_stored(owner, spec.kind)) {
      const std::string head =
          stored_name(architecture_.family.name_of({ModuleName::head}), spec.kind);
      if (is_stored(head, spec.kind)) owner = head;
    }
    if (!claims_) return;
    if (is_stored_quantized(owner, spec.kind)) {
      module.quantized = format_->claim(*claims_, owner, module);
      KBIT_CHECK(module.quantized->rows() == spec.rows && module.quantized->cols() == spec.cols);
    } else {
      const std::string weight = weight_name_of(owner, spec.kind);
      // A view of a stack of experts keeps the stack's name.
      if (spec.experts > 0 && plan_.family->experts.transposed)
        module.transposed = claims_->claim(weight).name != weight;
      module.weight = claims_->claim_weight(weight, module.stored_shape());
    }
    if (spec.has_bias) module.bias = claims_->claim_weight(module.name + ".bias", {spec.biases()});

    // Only here does planning read weights, and it stops at the first difference.
    if (name == ModuleName::head && plan_.spec.head.tied && module.weight) {
      const std::optional<StoredTensor>& table = plan_.modules.front().weight;
      const bool is_stored_twice = table && table->file && table->name != module.weight->name &&
                                   have_same_values(*table, *module.weight);
      module.tied = module.tied || is_stored_twice;
    }
  }

  /// The type of a module that stays as the checkpoint has quantized it. `treatment` is the
  /// policy's.
  std::optional<StoredType> stored_type(const ModulePlan& module,
                                        const ModuleTreatment& treatment) const {
    if (!already_quantized_) return std::nullopt;
    if (module.quantized) return module.quantized->type();
    if (claims_ || treatment.kind != ModuleTreatment::Kind::quantize) return std::nullopt;
    return format_->declared_type(module);
  }

  void choose_storage(ModulePlan& module) const {
    using Kind = ModuleTreatment::Kind;
    ModuleTreatment treatment =
        policy_.choose(module.spec, policy_.lists(module.path) ? module.path : module.name);
    if (is_score_head(module.spec) && treatment.kind == Kind::quantize)
      treatment = {Kind::leave, "a score head is not quantized"};
    const std::optional<StoredType> stored = stored_type(module, treatment);
    if (stored) {
      treatment = {Kind::quantize, "quantized in the checkpoint"};
    } else if (already_quantized_ && treatment.kind == Kind::quantize) {
      treatment = {Kind::leave, "not quantized in the checkpoint"};
    }
    module.reason = std::move(treatment.reason);
    module.has_merged_update = architecture_.has_merged_update && !(stored && module.quantized);
    module.kept_in_fp32 = treatment.kind == Kind::keep_in_fp32;
    module.keeps_dtype = module.spec.kind == ModuleKind::raw || is_score_head(module.spec) ||
                         std::ranges::count(plan_.family->keep_in_fp32, module.spec.id.name) > 0;

    // As in transformers, what a quantized checkpoint left in floating point keeps its own type.
    const auto cast_of = [&](const std::optional<StoredTensor>& tensor) {
      if (module.kept_in_fp32 || module.is_new) return DType::float32;
      const bool keeps = module.keeps_dtype || (already_quantized_ && !asked_.dtype());
      return keeps && tensor ? tensor->dtype : plan_.dtype.value;
    };
    module.dtype = cast_of(module.weight);
    module.bias_dtype = cast_of(module.bias);
    module.format = {
        .rows = module.spec.rows,
        .cols = module.spec.cols,
        .compute = module.kept_in_fp32 || module.keeps_dtype ? Compute::float32 : plan_.compute,
        .is_sensitive = module.spec.is_sensitive || module.spec.is_router};
    module.store_as(storage_of(module.dtype));
    if (treatment.kind != Kind::quantize) return;

    const Quantization how = policy_.quantization().value_or(Quantization());
    module.format.outlier_threshold = how.int8_threshold;
    module.method = how.method;
    if (stored) return module.store_as(*stored);
    module.block_size = how.block_size;
    module.nested = how.double_quant;
    module.store_as(how.storage);
  }

  void summarize_quantization() {
    const auto first = std::ranges::find_if(
        plan_.modules, [](const ModulePlan& module) { return is_quantized(module.storage); });
    if (first == plan_.modules.end()) return;
    Quantization& how = plan_.quantization.emplace(policy_.quantization().value_or(Quantization()));
    // The model as a whole has one of kbit's own types only if kbit can write every module.
    const bool is_writable = std::ranges::none_of(plan_.modules, [&](const ModulePlan& module) {
      return is_quantized(module.storage) && module.storage != first->storage &&
             !is_bitsandbytes(module.storage);
    });
    how.storage = is_writable ? first->storage : Storage::other;
    how.block_size = first->block_size;
    how.double_quant = first->nested;
    how.includes_sensitive = std::ranges::any_of(plan_.modules, [](const ModulePlan& module) {
      return module.spec.is_sensitive && is_quantized(module.storage);
    });
  }

  void add_warnings() {
    std::vector<std::string> names;
    std::vector<std::string> stay_quantized;
    for (const ModulePlan& module : plan_.modules) {
      names.push_back(module.name);
      names.push_back(module.path);
      if (already_quantized_ && is_quantized(module.storage) && asked_.lists(module.name)) {
        stay_quantized.push_back(module.name);
      }
    }
    std::vector<std::string>& warnings = plan_.warnings;
    std::ranges::move(asked_.unmatched_names(names), std::back_inserter(warnings));
    const auto warn = [&](std::string_view format, const std::vector<std::string>& items) {
      if (!items.empty()) warnings.push_back(fmt::format(fmt::runtime(format), first_few(items)));
    };

    std::vector<std::string>& overruled = plan_.overruled;
    if (plan_.quantization) overruled = asked_.overruled_by(*plan_.quantization);
    const ModulePlan& head = plan_.modules.back();
    if (asked_.quantizes_head() && !is_quantized(head.storage)) {
      if (!already_quantized_) {
        throw error("--quantize-head asks to quantize {}, but {}", head.name, head.reason)
            .cure("drop one of the two");
      }
      overruled.emplace_back(spell_options("--quantize-head"));
    }
    if (already_quantized_) {
      warn("the checkpoint is already quantized and is loaded as it is, so {} cannot apply",
           overruled);
    } else if (!overruled.empty()) {
      throw error("{} does not apply to {}", overruled.front(),
                  name_of(policy_.quantization().value_or(Quantization()).storage))
          .cure("drop it, or add --quant int8");
    }
    warn("the checkpoint is already quantized, so {} cannot be left unquantized", stay_quantized);
    if (!stay_quantized.empty())
      overruled.push_back("leaving " + stay_quantized[0] + " unquantized");
    if (architecture_.format && !format_) {
      warnings.emplace_back(
          "config.json has a quantization_config, but no tensor is quantized; "
          "loading it as an unquantized checkpoint");
    }
  }

  const Architecture& architecture_;
  const std::optional<TensorIndex> normalized_;
  /// May be null.
  const TensorIndex* tensors_;
  const QuantPolicy& asked_;
  const std::shared_ptr<const CheckpointFormat> format_;
  /// Whether modules are quantized in the checkpoint, and stay so.
  const bool already_quantized_;
  const QuantPolicy policy_;
  LoadPlan plan_;
  std::optional<TensorClaims> claims_;
};

}  // namespace

LoadPlan make_plan(const Architecture& architecture, const TensorIndex* tensors,
                   const QuantPolicy& policy, StoredModules stored) {
  return Planner(architecture, tensors, policy, stored).run();
}

}  // namespace kbit
