#include "model/adapter/peft_adapter.h"

#include <algorithm>
#include <cmath>

#include <nlohmann/json.hpp>

#include "base/interrupt.h"
#include "base/random.h"
#include "model/module_reader.h"

namespace kbit {
namespace {

/// PEFT's start, which changes no output: one factor is random, and the other zero.
std::vector<float> fresh_values(const AdapterTensor& tensor, const LoadPlan& model,
                                ModuleReader& reader, Random& random) {
  using enum AdapterTensor::Kind;
  if (!tensor.is_low_rank()) {
    const ModulePlan& module = *std::ranges::find(model.modules, tensor.site.spec.id,
                                                  [](const ModulePlan& m) { return m.spec.id; });
    return tensor.kind == weight ? reader.decoded_weight(module) : read_all(*reader.bias(module));
  }
  std::vector<float> values(tensor.size());
  const bool is_table = tensor.site.spec.kind == ModuleKind::table;
  if (is_table && tensor.kind == b) {
    for (float& value : values) value = random.bell();
  } else if (!is_table && tensor.kind == a) {
    constexpr int kHalf = 1 << 23;
    const float step = 1 / (kHalf * std::sqrt(static_cast<float>(tensor.cols)));
    for (float& value : values) value = step * static_cast<float>(random.below(2 * kHalf) - kHalf);
  }
  return values;
}

Tensor lasting(Backend& backend, const AdapterTensor& tensor, const std::vector<float>& values) {
  Tensor result = backend.allocate(DType::float32, tensor.rows, tensor.cols);
  backend.write(result, values.data());
  return result;
}

Value share_of_expert(const Value& stack, int expert, int experts) {
  const std::int64_t rows = stack.data.rows() / experts;
  const auto own = [&](const Tensor& all) { return all.slice(expert * rows, rows); };
  return {own(stack.data),
          stack.is_traced() ? std::make_shared<Tensor>(own(*stack.gradient)) : nullptr};
}

void attach(ModuleAdapter& module, const AdapterTensor& tensor, const Value& value, float dropout) {
  using enum AdapterTensor::Kind;
  module.parts = tensor.site.parts;
  if (!tensor.is_low_rank()) {
    (tensor.kind == weight ? module.weight : module.bias) = value;
    return;
  }
  LowRank& update = module.low_rank ? *module.low_rank : module.low_rank.emplace();
  update.scale = tensor.scale;
  update.dropout = tensor.site.spec.kind == ModuleKind::table ? 0 : dropout;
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
          .is_table = kind == ModuleKind::table && !tensor.is_low_rank()};
}

}  // namespace

PeftAdapter::PeftAdapter(const AdapterPlan& plan, const LoadPlan& model, Backend& backend,
                         bool is_trained, std::uint64_t seed)
    : config_(plan.config), tensors_(plan.tensors), modules_(std::make_shared<Adapter>()) {
  ModuleReader reader(backend);
  Random random(seed);
  for (AdapterTensor& tensor : tensors_) {
    check_interrupt();
    Value value{lasting(backend, tensor,
                        tensor.stored ? tensor.from_stored(*tensor.stored)
                                      : fresh_values(tensor, model, reader, random))};
    if (is_trained && !tensor.is_frozen) {
      value.gradient =
          std::make_shared<Tensor>(lasting(backend, tensor, std::vector<float>(tensor.size())));
    }
    values_.push_back(value.data);
    if (!tensor.is_frozen) parameters_.push_back(as_parameter(tensor, value));

    const int experts = tensor.site.experts;
    ModuleId id = tensor.site.spec.id;
    if (experts == 0) attach((*modules_)[id], tensor, value, config_.dropout);
    for (id.expert = 0; id.expert < experts; ++id.expert)
      attach((*modules_)[id], tensor, share_of_expert(value, id.expert, experts), config_.dropout);
    if (tensor.twin && !(*modules_)[*tensor.twin].weight) (*modules_)[*tensor.twin].weight = value;
    tensor.stored.reset();
  }
}

void PeftAdapter::save(const fs::path& folder, const AdapterBase& base) const {
  std::vector<TensorHeader> headers;
  headers.reserve(tensors_.size());
  for (const AdapterTensor& tensor : tensors_)
    headers.push_back({tensor.name, DType::float32, tensor.stored_shape()});
  SafetensorsWriter writer(folder / kAdapterWeightsFile, headers, {{"format", "pt"}});
  for (size_t i = 0; i < tensors_.size(); ++i) {
    const std::vector<float> values =
        tensors_[i].to_stored(values_[i].backend().download<float>(values_[i]));
    writer.write(std::as_bytes(std::span(values)));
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
    tensor.from_stored(stored.at(tensor.name));
  }
  for (size_t i = 0; i < tensors_.size(); ++i) {
    const AdapterTensor& tensor = tensors_[i];
    values_[i].backend().write(values_[i], tensor.from_stored(stored.at(tensor.name)).data());
  }
  for (auto& [id, module] : *modules_) {
    if (module.low_rank) module.low_rank->needs_magnitude = false;
  }
}

}  // namespace kbit
