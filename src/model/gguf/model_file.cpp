#include "model/gguf/model_file.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <memory>
#include <set>
#include <span>
#include <utility>

#include <fmt/format.h>

#include "base/message.h"
#include "base/strings.h"
#include "formats/gguf/own_keys.h"
#include "model/gguf/config_reader.h"
#include "model/gguf/module_rows.h"
#include "model/loading/plan.h"
#include "nn/blocks/mla.h"

namespace kbit {
namespace {

/// A tensor that some files have in place of several others, with their rows in this order.
struct FusedGgufTensor {
  std::string_view name;
  std::array<std::string_view, 3> parts;
};
constexpr auto kFusedGgufTensors = std::to_array<FusedGgufTensor>({
    {"attn_qkv", {"attn_q", "attn_k", "attn_v"}},
    {"attn_qkv_gate", {"attn_qkv", "attn_gate"}},
    {"ffn_gate_up_exps", {"ffn_gate_exps", "ffn_up_exps"}},
    {"ssm_beta_alpha", {"ssm_beta", "ssm_alpha"}},
});

/// Older files have these two modules whole, as transformers does.
constexpr auto kUnsplitGgufTensors = std::to_array<FusedGgufTensor>({
    {"attn_kv_b", {"attn_k_b", "attn_v_b"}},
    {"ssm_in", {"attn_qkv", "attn_gate"}},
});

std::string layer_tensor_name(int layer, std::string_view name, bool of_bias = false) {
  return fmt::format("blk.{}.{}.{}", layer, name, of_bias ? "bias" : "weight");
}

/// The number of rows in the file that each of the tensor's sources has, and their length.
std::pair<std::int64_t, std::int64_t> stored_matrix_shape(const GgufTensor& tensor) {
  const ModuleSpec& spec = tensor.spec;
  if (tensor.transposed_rows == 0) return {spec.rows, spec.cols};
  return {spec.rows / tensor.transposed_rows * spec.cols, tensor.transposed_rows};
}

void require_gguf_values(const gguf::MappedTensor& tensor, std::span<const float> expected) {
  const auto is_close = [](float a, float b) { return std::fabs(a - b) <= 1e-5F * std::fabs(b); };
  if (std::ranges::equal(gguf_values(tensor), expected, is_close)) return;
  throw error("tensor {} in {} is not {} throughout, and kbit has no place for other values",
              tensor.name, tensor.path.string(), expected.front())
      .cure("choose another model");
}

/// Undoes the changes to the values of a norm's weight or of a recurrent layer's rates.
void restore_values(const GgufTensor& tensor, const SharedPath& path, std::span<float> values) {
  for (float& value : values) {
    if (tensor.negated_exp && !(value <= 0)) {
      throw error("tensor {} in {} has the value {}, and must be negative", tensor.name,
                  path.string(), value)
          .cure("{}", gguf::kConvertAgain);
    }
    value = tensor.negated_exp ? std::log(std::max(-value, std::numeric_limits<float>::min()))
                               : value - tensor.offset;
  }
}

/// Shows a module as [inputs, outputs], which is how GPT-2's checkpoints have it.
class TransposedGgufRows final : public GatheredRows {
 public:
  TransposedGgufRows(std::shared_ptr<const GatheredRows> module, const ModuleSpec& spec)
      : module_(std::move(module)), outputs_(spec.rows), inputs_(spec.cols) {}

  void read(Range rows, float* values) const override {
    std::vector<float> whole(outputs_ * inputs_);
    module_->read({0, outputs_}, whole.data());
    for (std::int64_t input = rows.first; input < rows.end(); ++input) {
      for (std::int64_t output = 0; output < outputs_; ++output)
        *values++ = whole[output * inputs_ + input];
    }
  }

 private:
  std::shared_ptr<const GatheredRows> module_;
  std::int64_t outputs_;
  std::int64_t inputs_;
};

/// `tensor` is the first of the module's.
StoredTensor gguf_weight(const ModulePlan& module, const GgufTensor& tensor,
                         const std::shared_ptr<const GgufModuleRows>& rows) {
  const ModuleSpec& spec = module.spec;
  StoredTensor stored = rows->parts().front().tensor.stored();
  if (spec.is_matrix() && !spec.is_router && rows->stays_quantized()) {
    stored.name = module.name + std::string(kGgufBlocksSuffix);
    stored.gathered = rows;
    return stored;
  }
  if (!spec.is_matrix()) {
    std::vector<float> values(spec.rows * spec.cols);
    rows->read({0, spec.rows}, values.data());
    restore_values(tensor, stored.path, values);
    return tensor_in_memory(module.weight_name(), module.stored_shape(), values, stored.path);
  }
  stored.name = module.weight_name();
  stored.shape = module.stored_shape();
  const bool has_one_float_type = std::ranges::all_of(rows->parts(), [&](const auto& part) {
    return gguf::float_type(part.tensor.type) == stored.dtype;
  });
  if (has_one_float_type && rows->map().is_identity() && !module.transposed) return stored;
  if (!has_one_float_type || rows->map().scales_rows()) stored.dtype = DType::float32;
  stored.gathered = rows;
  if (module.transposed) stored.gathered = std::make_shared<TransposedGgufRows>(rows, spec);
  return stored;
}

/// A layout lists orders of rows and columns before any tensor's shape is compared with it. This
/// keeps those lists smaller than the file, whatever sizes its keys state.
LoadPlan plan_within_file(const gguf::Reader& file) {
  LoadPlan plan =
      make_plan(Architecture(read_gguf_config(file)), nullptr, QuantPolicy::as_stored());
  const auto sides_of = [](const ModulePlan& module) -> std::int64_t {
    return (module.spec.rows + module.spec.cols) / std::max<std::int64_t>(1, module.spec.experts);
  };
  std::int64_t sides = 0;
  for (const ModulePlan& module : plan.modules) sides += sides_of(module);
  std::int64_t bytes = 0;
  for (const auto& entry : file.tensors()) bytes += std::ssize(entry.second.bytes);
  if (sides <= std::max<std::int64_t>(1 << 24, bytes / 16)) return plan;
  const ModulePlan& widest = *std::ranges::max_element(plan.modules, {}, sides_of);
  throw error("the keys of {} make {} [{}, {}], and its tensors are far too small for that",
              file.path().string(), widest.path, widest.spec.rows, widest.spec.cols)
      .cure("{}", gguf::kConvertAgain);
}

}  // namespace

Config read_gguf_config(const gguf::Reader& file) {
  const std::string origin = file.path().string();
  if (file.keys().find<std::string_view>("general.type") == "adapter") {
    throw error("{} is an adapter, and not a model", origin)
        .cure("give its base as MODEL, and this file to --adapter");
  }
  GgufConfigReader reader(file);
  reader.architecture.read_config(reader);
  reader.require_all_read();
  Json json = std::move(reader.config);
  if (!reader.wrapper.empty()) {
    json = {{"model_type", reader.wrapper},
            {"dtype", json.at("dtype")},
            {"tie_word_embeddings", json.at("tie_word_embeddings")},
            {"text_config", json}};
  }
  const Family& family = family_of(Config(json, origin));
  json["architectures"] = Json::array({family.architectures.front()});
  Json& text = family.text_config(json);
  for (const auto& [usual, own] : family.keys) {
    if (!text.contains(usual)) continue;
    Json value = std::move(text[usual]);
    text.erase(usual);
    text.emplace(own, std::move(value));
  }
  if (const auto merged =
          file.keys().find<std::vector<std::string_view>>(gguf::kMergedAdaptersKey)) {
    json[kMergedKey] = true;
    json[kMergedAdaptersKey] = std::vector<std::string>(merged->begin(), merged->end());
  }
  return {std::move(json), origin};
}

GgufModelFile::GgufModelFile(const gguf::Reader& file)
    : file_(file), plan_(plan_within_file(file)), layout_(plan_, GgufLayout::Use::reading) {
  adopt_file_variants();
  for (const GgufTensor& tensor : layout_.tensors) {
    find_places(tensor, false);
    if (!places_.contains(tensor.name)) throw missing_gguf_tensor(file_, tensor.name);
    if (tensor.sources.empty()) require_gguf_values(rows_of(tensor, 0), tensor.constants);
    if (!tensor.spec.has_bias) continue;
    find_places(tensor, true);
    // llama.cpp takes an absent bias of a matrix or a convolution for zeros.
    if (!places_.contains(tensor.bias_name()) && tensor.spec.is_vector())
      throw missing_gguf_tensor(file_, tensor.bias_name());
  }
  sort_other_tensors();
}

// The layout is that of kbit's export. llama.cpp's converter differs from it in a few ways.
void GgufModelFile::adopt_file_variants() {
  const auto has_key = [&](std::string_view key) {
    return file_.keys().has(fmt::format("{}.{}", architecture_name(), key));
  };
  const bool folds_epsilon = has_key(kFoldedEpsilonKey);
  const bool folds_scale = !has_key(kYarnLogMultiplierKey);
  std::set<std::string> dropped;
  for (GgufTensor& tensor : layout_.tensors) {
    const ModuleId id = tensor.spec.id;
    if ((!folds_epsilon && (id.name == MlaSpec::kQueryDown || id.name == MlaSpec::kKvDown)) ||
        (!folds_scale && (id.name == MlaSpec::kQuery || id.name == MlaSpec::kQueryUp))) {
      tensor.factor = 1;
    }
    for (const auto& [name, parts] : kUnsplitGgufTensors) {
      const std::string whole = layer_tensor_name(id.layer, name);
      if (tensor.row_order.empty() || tensor.name != layer_tensor_name(id.layer, parts[0]) ||
          tensor.first_row != 0 || file_.find(whole) == nullptr) {
        continue;
      }
      const ModuleSpec& spec = plan_.module_with(tensor.sources.front()).spec;
      if (spec.rows == tensor.spec.rows) continue;
      tensor = {.name = whole, .spec = spec, .sources = {spec.id}, .takes_lora = tensor.takes_lora};
      dropped.insert(layer_tensor_name(id.layer, parts[1]));
    }
  }
  std::erase_if(layout_.tensors,
                [&](const GgufTensor& each) { return dropped.contains(each.name); });
}

void GgufModelFile::find_places(const GgufTensor& tensor, bool of_bias) {
  const auto name_of_part = [&](const GgufTensor& part) {
    return of_bias ? part.bias_name() : part.name;
  };
  const auto rows_of_part = [&](const GgufTensor& part) {
    return of_bias ? part.spec.biases() : stored_matrix_shape(part).first;
  };
  const auto shape_with = [&](std::int64_t rows) {
    std::vector<std::int64_t> shape{std::ssize(tensor.sources), rows};
    if (!of_bias) shape.push_back(tensor.spec.cols);
    return shape;
  };
  const std::string name = name_of_part(tensor);
  if (places_.contains(name)) return;
  if (const gguf::MappedTensor* own = file_.find(name)) {
    require_gguf_shape(*own, of_bias ? shape_with(rows_of_part(tensor)) : tensor.shape());
    places_[name] = {own, 0, rows_of_part(tensor)};
    return;
  }
  const int layer = tensor.spec.id.layer;
  for (const FusedGgufTensor& fused : kFusedGgufTensors) {
    const gguf::MappedTensor* whole = file_.find(layer_tensor_name(layer, fused.name, of_bias));
    if (whole == nullptr || tensor.name != layer_tensor_name(layer, fused.parts[0])) continue;
    std::vector<std::pair<std::string, std::int64_t>> starts;
    std::int64_t rows = 0;
    for (const std::string_view part : fused.parts) {
      const auto found =
          std::ranges::find(layout_.tensors, layer_tensor_name(layer, part), &GgufTensor::name);
      if (found == layout_.tensors.end()) continue;
      starts.emplace_back(name_of_part(*found), rows);
      rows += rows_of_part(*found);
    }
    require_gguf_shape(*whole, shape_with(rows));
    for (const auto& [part, first] : starts) places_[part] = {whole, first, rows};
  }
}

void GgufModelFile::sort_other_tensors() {
  std::set<const gguf::MappedTensor*> used;
  for (const auto& [name, place] : places_) used.insert(place.tensor);
  // The converter keeps the multi-token prediction layers, and the unused keys and values of layers
  // that share another's KV cache.
  std::vector<std::string> starts{"rope_freqs.weight", "rope_factors_long.weight",
                                  "rope_factors_short.weight"};
  const auto blocks =
      file_.keys().get<std::int64_t>(fmt::format("{}.block_count", architecture_name()));
  for (std::int64_t layer = 0; layer < blocks; ++layer) {
    if (layer >= std::ssize(layout_.layers)) {
      starts.push_back(fmt::format("blk.{}.", layer));
    } else if (const auto& heads = layout_.layers[layer].attention; heads && heads->kv_source) {
      for (const char* name : {"attn_k", "attn_v", "attn_k_norm"})
        starts.push_back(fmt::format("blk.{}.{}.", layer, name));
    }
  }
  std::vector<std::string> unknown;
  for (const auto& entry : file_.tensors()) {
    if (used.contains(&entry.second)) continue;
    const auto is_start = [&](const std::string& start) { return entry.first.starts_with(start); };
    if (std::ranges::any_of(starts, is_start)) {
      others_.push_back(&entry.second);
    } else {
      unknown.push_back(entry.first);
    }
  }
  if (unknown.empty()) return;
  throw error("{} has the tensors {}, which kbit does not implement for this architecture",
              file_.path().string(), first_few(unknown))
      .cure("choose another model, or a file that llama.cpp's converter wrote");
}

gguf::MappedTensor GgufModelFile::rows_of(const GgufTensor& tensor, size_t source) const {
  const Place& place = places_.at(tensor.name);
  const auto [rows, cols] = stored_matrix_shape(tensor);
  return gguf_rows(*place.tensor,
                   {place.first + static_cast<std::int64_t>(source) * place.stride, rows}, cols);
}

std::vector<float> GgufModelFile::bias_of(const GgufTensor& tensor, size_t source) const {
  const auto found = places_.find(tensor.bias_name());
  if (found == places_.end()) return std::vector<float>(tensor.spec.biases());
  const Place& place = found->second;
  if (!gguf::float_type(place.tensor->type)) {
    throw error("the bias {} in {} is quantized", place.tensor->name, place.tensor->path.string())
        .cure("use a file that llama-quantize wrote");
  }
  const std::int64_t first = place.first + static_cast<std::int64_t>(source) * place.stride;
  return gguf_values(gguf_rows(*place.tensor, {first, tensor.spec.biases()}, 1));
}

TensorIndex GgufModelFile::tensors() const {
  // The tensors of one module, or of one module in every expert, by the id of the first.
  std::map<ModuleId, std::vector<const GgufTensor*>> groups;
  for (const GgufTensor& tensor : layout_.tensors) {
    if (!tensor.sources.empty()) groups[tensor.sources.front()].push_back(&tensor);
  }
  std::map<ModuleId, const ModulePlan*> modules;
  for (const ModulePlan& module : plan_.modules) modules[module.spec.id] = &module;

  TensorIndex index;
  for (const auto& [id, group] : groups) {
    const auto map = std::make_shared<const GgufRowMap>(group);
    const GgufTensor& first = *group.front();
    for (size_t source = 0; source < first.sources.size(); ++source) {
      const ModulePlan& module = *modules.at(first.sources[source]);
      std::vector<gguf::MappedTensor> parts;
      parts.reserve(group.size());
      for (const GgufTensor* tensor : group) parts.push_back(rows_of(*tensor, source));
      const StoredTensor weight = gguf_weight(
          module, first, std::make_shared<GgufModuleRows>(map, std::move(parts), first.spec.cols));
      index[weight.name] = weight;
      if (!first.spec.has_bias) continue;

      std::vector<float> bias(module.spec.biases());
      for (const GgufTensor* tensor : group) {
        const std::vector<float> stored = bias_of(*tensor, source);
        if (!module.spec.has_bias) {
          // llama.cpp needs some biases that the model lacks.
          if (const gguf::MappedTensor* needless = file_.find(tensor->bias_name()))
            require_gguf_values(*needless, std::vector<float>(stored.size()));
          continue;
        }
        const GgufOrder rows = tensor->source_rows({0, std::ssize(stored)});
        for (size_t i = 0; i < rows.size(); ++i)
          bias[rows[i]] = stored[i] / tensor->factor_of(rows[i]);
      }
      const std::string name = module.name + ".bias";
      if (!bias.empty())
        index[name] = tensor_in_memory(name, {std::ssize(bias)}, bias, weight.path);
    }
  }
  return index;
}

}  // namespace kbit
