#include "model/loading/plan.h"

#include <algorithm>
#include <set>

#include "model/formats/compressed_tensors_writer.h"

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

std::string weight_name_of(const std::string& path, ModuleKind kind) {
  return kind == ModuleKind::raw ? path : path + ".weight";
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
    if (!module.tied && !module.spec.is_buffer && !module.is_placeholder)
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
  if (shape.id.name == ModuleName::head && (saves_tied() || module.is_placeholder)) return 0;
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

}  // namespace kbit
