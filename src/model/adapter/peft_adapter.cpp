#include "model/adapter/peft_adapter.h"

#include <algorithm>
#include <cmath>

#include <nlohmann/json.hpp>

#include "base/interrupt.h"
#include "base/random.h"
#include "model/adapter/dequantized_rows.h"
#include "model/loading/module_reader.h"

namespace kbit {
namespace {

/// PEFT's initialization, which changes no output: one LoRA factor is random, and the other zero.
/// A new score head gets transformers' initialization.
std::vector<float> fresh_values(const AdapterTensor& tensor, const LoadPlan& model,
                                ModuleReader& reader, Random& random) {
  using enum AdapterTensor::Kind;
  if (tensor.kind == bias) return read_all(*reader.bias(model.module_with(tensor.site.spec.id)));
  std::vector<float> values(tensor.size());
  const bool is_table = tensor.site.spec.kind == ModuleKind::embedding;
  if (tensor.kind == weight) {
    constexpr float kInitializerRange = 0.02F;
    for (float& value : values) value = kInitializerRange * random.normal();
  } else if (is_table && tensor.kind == b) {
    for (float& value : values) value = random.normal();
  } else if (!is_table && tensor.kind == a) {
    constexpr int kHalf = 1 << 23;
    const float step = 1 / (kHalf * std::sqrt(static_cast<float>(tensor.cols)));
    for (float& value : values) value = step * static_cast<float>(random.below(2 * kHalf) - kHalf);
  }
  return values;
}

/// The rows that the adapter has no values for start as the base's.
std::vector<float> token_values(const AdapterTensor& tensor, const AdapterPlan& plan,
                                const LoadPlan& model, ModuleReader& reader) {
  std::vector<float> values =
      tensor.stored ? tensor.from_stored(*tensor.stored) : std::vector<float>();
  const size_t known = values.size() / tensor.cols;
  if (known == tensor.tokens.size()) return values;
  values.resize(tensor.size());
  DequantizedRows base = base_rows(plan, model, tensor.site.spec.id, reader);
  for (size_t i = known; i < tensor.tokens.size(); ++i) {
    base.move_to(tensor.tokens[i], 1);
    base.read(tensor.tokens[i], std::span(values).subspan(i * tensor.cols, tensor.cols));
  }
  return values;
}

void write_stored(const AdapterTensor& tensor, const StoredTensor& stored, const Tensor& target) {
  for (const Range band : tensor.bands())
    target.backend().write(target.slice(band.first, band.count),
                           tensor.from_stored(stored, band).data());
}

void write_start(const AdapterTensor& tensor, const AdapterPlan& plan, const LoadPlan& model,
                 ModuleReader& reader, Random& random, const Tensor& target) {
  Backend& backend = target.backend();
  if (tensor.kind == AdapterTensor::Kind::token_rows)
    return backend.write(target, token_values(tensor, plan, model, reader).data());
  if (tensor.stored) return write_stored(tensor, *tensor.stored, target);
  if (tensor.kind != AdapterTensor::Kind::weight || model.module_with(tensor.site.spec.id).is_new)
    return backend.write(target, fresh_values(tensor, model, reader, random).data());
  DequantizedRows base = base_rows(plan, model, tensor.site.spec.id, reader);
  for (const Range band : tensor.bands()) {
    std::vector<float> values(band.count * tensor.cols);
    base.move_to(band.first, band.count);
    base.read(band.first, values);
    backend.write(target.slice(band.first, band.count), values.data());
  }
}

void copy_stored_rows(const StoredTensor& table, Range band, SafetensorsWriter& writer) {
  const size_t row_bytes = table.bytes.size() / table.shape[0];
  std::vector<std::byte> bytes(band.count * row_bytes);
  table.file->copy(table.bytes.subspan(band.first * row_bytes, bytes.size()), bytes.data());
  writer.write(bytes);
}

Value slice_of_expert(const Value& stack, int expert, int experts) {
  const std::int64_t rows = stack.data.rows() / experts;
  const auto own = [&](const Tensor& all) { return all.slice(expert * rows, rows); };
  return {own(stack.data),
          stack.requires_grad() ? std::make_shared<Tensor>(own(*stack.gradient)) : nullptr};
}

void attach(ModuleAdapter& module, const AdapterTensor& tensor, const Value& value, float dropout) {
  using enum AdapterTensor::Kind;
  module.parts = tensor.site.parts;
  if (tensor.kind == token_rows) {
    module.token_rows = value;
    module.tokens = tensor.tokens;
    return;
  }
  if (!tensor.is_lora()) {
    (tensor.kind == weight ? module.weight : module.bias) = value;
    return;
  }
  Lora& update = module.lora ? *module.lora : module.lora.emplace();
  update.scale = tensor.scale;
  update.dropout = tensor.site.spec.kind == ModuleKind::embedding ? 0 : dropout;
  if (tensor.kind == a) update.a = value;
  if (tensor.kind == b) update.b = value;
  if (tensor.kind == b_bias) update.bias = value;
  if (tensor.kind == magnitude) {
    update.magnitude = value;
    update.needs_magnitude = !tensor.stored;
  }
}

NamedParameter as_parameter(const AdapterTensor& tensor, const Value& value) {
  const ModuleKind kind = tensor.site.spec.kind;
  return {.name = tensor.name,
          .value = value,
          .decays = kind != ModuleKind::norm && !tensor.name.ends_with(".bias"),
          .is_table = kind == ModuleKind::embedding && !tensor.is_lora(),
          .has_loraplus_rate = kind != ModuleKind::embedding &&
                               (tensor.kind == TensorKind::b || tensor.stored_shape().size() == 1)};
}

}  // namespace

PeftAdapter::PeftAdapter(const AdapterPlan& plan, const LoadPlan& model, Backend& backend,
                         bool is_trained, std::uint64_t seed)
    : config_(plan.config), tensors_(plan.tensors), modules_(std::make_shared<Adapter>()) {
  ModuleReader reader(backend);
  Random random(seed);
  for (AdapterTensor& tensor : tensors_) {
    check_interrupt();
    if (tensor.is_in_base) {
      values_.emplace_back();
      continue;
    }
    Value value{backend.allocate(DType::float32, tensor.rows, tensor.cols)};
    write_start(tensor, plan, model, reader, random, value.data);
    if (is_trained && !tensor.is_frozen) {
      value.gradient =
          std::make_shared<Tensor>(backend.allocate(DType::float32, tensor.rows, tensor.cols));
      backend.clear(*value.gradient);
    }
    values_.push_back(value.data);
    if (!tensor.is_frozen) parameters_.push_back(as_parameter(tensor, value));

    const int experts = tensor.site.experts;
    ModuleId id = tensor.site.spec.id;
    if (experts == 0) attach((*modules_)[id], tensor, value, config_.dropout);
    for (id.expert = 0; id.expert < experts; ++id.expert)
      attach((*modules_)[id], tensor, slice_of_expert(value, id.expert, experts), config_.dropout);
    if (tensor.tied_module && (!tensor.is_frozen || !(*modules_)[*tensor.tied_module].weight))
      attach((*modules_)[*tensor.tied_module], tensor, value, 0);
    tensor.stored.reset();
  }
}

void PeftAdapter::save(const fs::path& folder, const AdapterBase& base) const {
  std::vector<TensorHeader> headers;
  headers.reserve(tensors_.size());
  for (const AdapterTensor& tensor : tensors_) {
    const DType dtype = tensor.is_in_base ? tensor.stored->dtype : DType::float32;
    headers.push_back({tensor.name, dtype, tensor.stored_shape()});
  }
  SafetensorsWriter writer(folder / kAdapterWeightsFile, headers, {{"format", "pt"}});
  for (size_t i = 0; i < tensors_.size(); ++i) {
    for (const Range band : tensors_[i].bands()) {
      if (tensors_[i].is_in_base) {
        copy_stored_rows(*tensors_[i].stored, band, writer);
        continue;
      }
      const Tensor rows = values_[i].slice(band.first, band.count);
      const std::vector<float> values = tensors_[i].to_stored(rows.backend().download<float>(rows));
      writer.write(std::as_bytes(std::span(values)));
    }
  }
  writer.commit();
  base.save_options(folder);

  // Last, since it is what marks a folder as an adapter.
  Json json = config_.to_json();
  json["base_model_name_or_path"] = base.name;
  json["revision"] = base.revision.empty() ? Json() : Json(base.revision);
  write_json_file(folder / kAdapterConfigFile, json);
}

void PeftAdapter::restore(const fs::path& folder) {
  const TensorIndex stored = read_adapter_tensors(Repository::open(folder.string()));
  const bool has_same_names = stored.size() == tensors_.size() &&
                              std::ranges::all_of(tensors_, [&](const AdapterTensor& tensor) {
                                return stored.contains(tensor.name);
                              });
  if (!has_same_names) {
    throw error("the adapter in {} is on other modules than this one", folder.string())
        .cure("use the model and the LoRA options that it was made with");
  }
  // Reading twice finds every fault first, without holding a second adapter in memory.
  for (const AdapterTensor& tensor : tensors_) {
    tensor.check(stored.at(tensor.name));
    for (const Range band : tensor.bands()) tensor.from_stored(stored.at(tensor.name), band);
  }
  for (size_t i = 0; i < tensors_.size(); ++i) {
    if (values_[i]) write_stored(tensors_[i], stored.at(tensors_[i].name), values_[i]);
  }
  for (auto& [id, module] : *modules_) {
    if (module.lora) module.lora->needs_magnitude = false;
  }
}

}  // namespace kbit
