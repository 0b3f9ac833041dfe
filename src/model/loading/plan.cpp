#include "model/loading/plan.h"

#include <algorithm>
#include <array>
#include <iterator>
#include <set>

#include <fmt/format.h>

#include "base/message.h"
#include "base/strings.h"
#include "model/formats/compressed_tensors_writer.h"
#include "model/formats/stacked_experts.h"
#include "model/loading/group_size.h"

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

std::optional<QuantConfig> declared_quantization(const CheckpointFormat* format,
                                                 const Config& config) {
  if (format == nullptr) return std::nullopt;
  QuantConfig declared = format->quant_config();
  if (declared.quantization)
    declared.quantization->method = read_quant_method(config, kQuantMethodKey);
  return declared;
}

std::vector<std::string> declared_merges(const Config& config) {
  using Digests = std::vector<std::string>;
  if (!config.flag(kMergedKey)) return {};
  return config.get<Digests>(kMergedAdaptersKey).value_or(Digests{kUnknownAdapter});
}

Quantization declared_base(const Config& base) {
  const int block_size = base.size("quant_block_size", Quantization().block_size);
  Storage storage = Storage::nf4;
  for (const Storage other : {Storage::fp4, Storage::w4a16}) {
    if (base.get<std::string>("quant") == name_of(other)) storage = other;
  }
  if (!allows_block_size(storage, block_size))
    throw base.bad_value("quant_block_size", "a power of two from 32 to 4096");
  return {
      .storage = storage, .block_size = block_size, .method = read_quant_method(base, "encoder")};
}

/// Old checkpoints store RoPE's tables, and TRL's PPO leaves its value head beside the model.
constexpr auto kUnusedTensors = std::to_array<std::string_view>(
    {".inv_freq", ".cos_cached", ".sin_cached", "v_head.summary.weight", "v_head.summary.bias"});

std::string weight_name_of(const std::string& path, ModuleKind kind) {
  return kind == ModuleKind::raw ? path : path + ".weight";
}

std::uint64_t saved_weight_bytes(const ModulePlan& module) {
  const ModuleSpec& spec = module.spec;
  if (!is_quantized(module.storage)) return spec.rows * spec.cols * size_of(module.dtype);
  if (is_symmetric(module.storage)) return compressed_bytes(module);
  if (module.storage != Storage::other)
    return quantized_bytes(spec, module.storage, module.block_size, module.nested);
  if (module.quantized) return module.quantized->stored_bytes();
  // Without tensors, each group is assumed to have a 16-bit scale, and a zero point if any.
  const QuantScheme& scheme = module.format.scheme;
  const std::int64_t group_bits = 16 + (scheme.has_offset ? scheme.bits : 0);
  return spec.rows * (spec.cols * scheme.bits + scheme.groups(spec.cols) * group_bits) / 8;
}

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
    return architecture_.score_head && spec.id.name == ModuleName::head;
  }

  /// Whether a tensor belongs to a head that the model's score head has taken the place of.
  bool is_in_replaced_head(const std::string& tensor) const {
    return architecture_.score_head &&
           (lies_within(tensor, architecture_.family.name_of({ModuleName::head})) ||
            (architecture_.score_head->is_new && lies_within(tensor, kScoreHeadPath)));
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
    module.is_new = is_score_head(spec) && architecture_.score_head->is_new;
    if (module.is_new) return;

    // A tied pair is saved under either name. Where both are there, they may differ.
    std::string owner = module.name;
    if (plan_.spec.head.tied && (name == ModuleName::head || name == ModuleName::embedding)) {
      const ModuleName other = name == ModuleName::head ? ModuleName::embedding : ModuleName::head;
      const std::string partner = stored_name(architecture_.family.name_of({other}), spec.kind);
      module.tied = !is_stored(owner, spec.kind) &&
                    (is_stored(partner, spec.kind) || name == ModuleName::head);
      if (module.tied) owner = partner;
    } else if (architecture_.score_head && name == ModuleName::embedding &&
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

Architecture::Architecture(const Config& config, const Repository* repository)
    : family(family_of(config)),
      format(find_checkpoint_format(config, repository)),
      quantized(declared_quantization(format.get(), config)),
      spec(family.spec_of(config, repository)),
      score_head(ScoreHead::of(config, family)),
      dtype(declared_dtype(config) ? declared_dtype(config)
                                   : declared_dtype(family.text_config(config))),
      is_merged(config.flag(kMergedKey)),
      merged_adapters(declared_merges(config)),
      has_merged_update(!merged_adapters.empty()),
      merged_base(declared_base(config.section(kMergedBaseKey))) {}

void ModulePlan::store_as(Storage new_storage) {
  storage = new_storage;
  format.scheme = scheme_of(storage, block_size, spec.cols);
  if (!is_quantized(storage)) format.dtype = dtype_of(storage);
}

void ModulePlan::store_as(const StoredType& type) {
  block_size = type.block_size;
  nested = type.nested;
  dtype = type.dtype.value_or(dtype);
  if (type.storage != Storage::other) return store_as(type.storage);
  storage = Storage::other;
  type_name = type.name;
  format.scheme = type.scheme;
}

bool ModulePlan::keeps_stored_codes() const {
  return quantized && quantized->type().storage == storage &&
         quantized->type().block_size == block_size;
}

const StoredTensor* ModulePlan::stored_tensor() const {
  if (quantized) return &quantized->codes();
  return weight && weight->file ? &*weight : nullptr;
}

std::string ModulePlan::weight_name() const {
  return weight_name_of(name, spec.kind);
}

std::vector<std::int64_t> ModulePlan::stored_shape() const {
  if (spec.is_vector()) return {spec.cols};
  if (spec.kind == ModuleKind::convolution) return {spec.rows, 1, spec.cols};
  return transposed ? std::vector{spec.cols, spec.rows} : std::vector{spec.rows, spec.cols};
}

bool ModulePlan::stays_mapped() const {
  return spec.kind == ModuleKind::embedding &&
         (!weight || weight->dtype == dtype || dtype == DType::float32);
}

bool ModulePlan::has_weights_of(const ModulePlan& other) const {
  const auto cast = [](const ModulePlan& module) {
    return module.weight && module.dtype == DType::float32 ? module.weight->dtype : module.dtype;
  };
  if (cast(*this) != cast(other)) return false;
  if (!is_quantized(storage)) return !is_quantized(other.storage);
  return storage == other.storage && block_size == other.block_size && nested == other.nested &&
         method == other.method;
}

std::string LoadPlan::quant_name() const {
  if (!quantization) return "none";
  return quantization->storage == Storage::other ? format->name()
                                                 : std::string(name_of(quantization->storage));
}

bool LoadPlan::has_quantized_modules(const TensorIndex& tensors) const {
  return format && format->has_quantized_modules(tensors);
}

std::int64_t LoadPlan::parameters() const {
  std::int64_t count = 0;
  for (const ModulePlan& module : modules) {
    if (!module.tied && !module.spec.is_buffer)
      count += module.spec.rows * module.spec.cols + module.spec.biases();
  }
  return count;
}

const ModulePlan& LoadPlan::module_with(ModuleId id) const {
  return *std::ranges::find(modules, id, [](const ModulePlan& module) { return module.spec.id; });
}

bool LoadPlan::saves_tied() const {
  return has_tied_head() && modules.front().storage == modules.back().storage;
}

std::uint64_t LoadPlan::saved_bytes(const ModulePlan& module) const {
  const ModuleSpec& shape = module.spec;
  if (shape.id.name == ModuleName::head && saves_tied()) return 0;
  return saved_weight_bytes(module) + shape.biases() * size_of(module.bias_dtype);
}

std::vector<std::string> LoadPlan::unquantized_paths() const {
  std::set<int> layers_with_quantized_experts;
  for (const ModulePlan& module : modules) {
    if (module.spec.experts > 0 && is_quantized(module.storage))
      layers_with_quantized_experts.insert(module.spec.id.layer);
  }
  std::vector<std::string> paths;
  for (const ModulePlan& module : modules) {
    const ModuleSpec& own = module.spec;
    if (own.kind != ModuleKind::linear || is_quantized(module.storage)) continue;
    std::string path = module.path;
    if (own.experts > 0 && !layers_with_quantized_experts.contains(own.id.layer))
      path = std::string(moe_block_path(module.path)) + ".experts";
    if (paths.empty() || paths.back() != path) paths.push_back(std::move(path));
  }
  return paths;
}

std::vector<std::string> LoadPlan::names_kept_in_fp32() const {
  std::vector<std::string> names;
  for (const ModulePlan& module : modules) {
    if (module.kept_in_fp32) names.push_back(module.name);
  }
  return names;
}

std::vector<const StoredTensor*> LoadPlan::copied_tensors() const {
  std::vector<const StoredTensor*> tensors;
  for (const auto& tower : towers) {
    for (const auto& entry : tower.second) tensors.push_back(&entry.second);
  }
  for (const auto& entry : mtp) tensors.push_back(&entry.second);
  return tensors;
}

void LoadPlan::require_unchanged_files() const {
  std::set<const MappedFile*> files;
  for (const ModulePlan& module : modules) {
    if (module.weight) files.insert(module.weight->file.get());
    if (!module.quantized) continue;
    for (const StoredTensor& tensor : module.quantized->tensors()) files.insert(tensor.file.get());
  }
  for (const StoredTensor* tensor : copied_tensors()) files.insert(tensor->file.get());
  files.erase(nullptr);
  for (const MappedFile* file : files) file->require_unchanged();
}

LoadPlan make_plan(const Architecture& architecture, const TensorIndex* tensors,
                   const QuantPolicy& policy, StoredModules stored) {
  return Planner(architecture, tensors, policy, stored).run();
}

}  // namespace kbit
