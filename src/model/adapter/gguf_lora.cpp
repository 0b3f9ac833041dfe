#include "model/adapter/gguf_lora.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <span>
#include <string>
#include <utility>

#include <fmt/format.h>

#include "base/message.h"
#include "base/strings.h"
#include "model/gguf/module_rows.h"

namespace kbit {
namespace {

constexpr const char* kOtherModelCure = "check that the adapter was made for this model";

void require_plain_gguf_lora(const gguf::Reader& file, const GgufLayout& layout) {
  const gguf::Keys& keys = file.keys();
  const std::string path = file.path().string();
  if (const auto type = keys.get<std::string_view>("adapter.type"); type != "lora")
    throw error("{} is an adapter of the type '{:.80}'", path, type).cure("use a LoRA");
  if (!keys.starting_with("adapter.alora.").empty()) {
    throw error("{} is an activated LoRA (adapter.alora), which is not supported", path)
        .cure("use a plain LoRA");
  }
  const std::string_view own = GgufArchitecture::of(file).name;
  // The converter gives some Mistral models either of these two, which have the same tensors.
  const auto is_llama = [](std::string_view name) { return name == "llama" || name == "mistral3"; };
  const std::string_view needed = layout.architecture.name;
  if (own == needed || (is_llama(own) && is_llama(needed))) return;
  throw error("the adapter {} is for the architecture {}, and the model has {}", path, own, needed)
      .cure("{}", kOtherModelCure);
}

/// The id of the site that a module belongs to.
ModuleId site_id_of(const ModuleSpec& module) {
  return module.experts > 0 ? module.id.sibling(-module.group_index) : module.id;
}

}  // namespace

bool is_gguf_lora(const Repository& repository) {
  return repository.is_gguf() &&
         repository.gguf().keys().find<std::string_view>("general.type") == "adapter";
}

GgufLora::GgufLora(const gguf::Reader& file, const LoadPlan& model, const std::vector<Site>& sites)
    : file_(file),
      layout_(model, GgufLayout::Use::reading),
      alpha_(file.keys().find<float>("adapter.lora.alpha").value_or(0)) {
  require_plain_gguf_lora(file, layout_);
  if (!std::isfinite(alpha_) || alpha_ < 0)
    throw file.keys().bad_value("adapter.lora.alpha", fmt::format("is {}", alpha_));
  std::set<std::string> unknown;
  for (const auto& entry : file.tensors()) unknown.insert(entry.first);
  std::map<const Site*, int> ranks;
  for (const GgufTensor& tensor : layout_.tensors) {
    if (!tensor.spec.is_matrix() || tensor.transposed_rows != 0 ||
        tensor.shape().size() > tensor.matrix_shape().size() ||
        unknown.erase(tensor.name + ".lora_a") + unknown.erase(tensor.name + ".lora_b") == 0) {
      continue;
    }
    const ModuleSpec& module = model.module_with(tensor.sources.front()).spec;
    const Site& site = *std::ranges::find(sites, site_id_of(module),
                                          [](const Site& each) { return each.spec.id; });
    Part part = read_part(tensor);
    if (site.experts > 0) part.first_row = module.group_index * module.rows;
    ranks[&site] = add_part(site, part);
  }
  if (!unknown.empty() || ranks.empty()) {
    throw error("the adapter {} has tensors that are no LoRA of this model's modules: {}",
                file.path().string(), first_few(std::vector(unknown.begin(), unknown.end())))
        .cure("{}, or use its PEFT folder", kOtherModelCure);
  }
  config_.r = ranks.begin()->second;
  // llama.cpp reads an alpha of 0 as a scale of 1.
  config_.alpha = alpha_ != 0 ? alpha_ : static_cast<float>(config_.r);
  for (const auto& [site, rank] : ranks) {
    (site->parameter.empty() ? config_.target_modules.names : config_.target_parameters)
        .push_back(site->key());
    if (rank != config_.r) config_.rank_pattern.emplace_back(site->key(), rank);
  }
}

GgufLora::Part GgufLora::read_part(const GgufTensor& tensor) const {
  const auto factor = [&](const char* suffix) {
    const gguf::MappedTensor* found = file_.find(tensor.name + suffix);
    if (found == nullptr) throw missing_gguf_tensor(file_, tensor.name + suffix);
    return found;
  };
  const gguf::MappedTensor* a = factor(".lora_a");
  const gguf::MappedTensor* b = factor(".lora_b");
  const auto rank = static_cast<int>(std::min<std::int64_t>(b->shape.back(), LoraConfig::kMaxRank));
  const auto [a_shape, b_shape] = tensor.lora_shapes(rank);
  require_gguf_shape(*a, a_shape);
  require_gguf_shape(*b, b_shape);
  return {&tensor, a, b, rank};
}

int GgufLora::add_part(const Site& site, Part part) {
  std::vector<Part>& parts = parts_[site.spec.id];
  int rank = 0;
  for (const Part& earlier : parts) rank = std::max(rank, earlier.first_rank + earlier.rank);
  const auto same = std::ranges::find_if(parts, [&](const Part& earlier) {
    return earlier.a->type == part.a->type && std::ranges::equal(earlier.a->bytes, part.a->bytes);
  });
  part.first_rank = same != parts.end() ? same->first_rank : rank;
  parts.push_back(part);
  return std::max(rank, part.first_rank + part.rank);
}

std::vector<float> GgufLora::values_of_a(const AdapterTensor& tensor) const {
  std::vector<float> values(tensor.size());
  for (const Part& part : parts_.at(tensor.site.spec.id)) {
    std::vector<float> own = gguf_values(*part.a);
    if (part.tensor->spec.kind == ModuleKind::embedding) own = transposed_values(own, tensor.cols);
    part.tensor->restore_columns(own);
    const std::int64_t size = part.rank * tensor.cols;
    for (std::int64_t expert = 0; expert < std::ssize(part.tensor->sources); ++expert) {
      std::copy_n(&own[expert * size], size,
                  &values[(expert * tensor.rank + part.first_rank) * tensor.cols]);
    }
  }
  return values;
}

std::vector<float> GgufLora::values_of_b(const AdapterTensor& tensor) const {
  std::vector<float> values(tensor.size());
  for (const Part& part : parts_.at(tensor.site.spec.id)) {
    const GgufTensor& base = *part.tensor;
    const std::vector<float> own = gguf_values(*part.b);
    const double scale = alpha_ != 0 ? static_cast<double>(alpha_) / part.rank : 1;
    const float ratio = static_cast<float>(scale) / tensor.scale;
    const std::int64_t experts = std::ssize(base.sources);
    const GgufOrder rows = base.source_rows({0, std::ssize(own) / experts / part.rank});
    const float* next = own.data();
    for (std::int64_t expert = 0; expert < experts; ++expert) {
      for (const std::int64_t row : rows) {
        // Only the converter writes a LoRA that llama.cpp would skip, and it scales no rows.
        const float factor = ratio / (base.takes_lora ? base.factor_of(row) : 1);
        const std::int64_t place = expert * (tensor.rows / experts) + part.first_row + row;
        for (int k = 0; k < part.rank; ++k)
          values[place * tensor.rank + part.first_rank + k] = *next++ * factor;
      }
    }
  }
  return values;
}

StoredTensor GgufLora::stored(const AdapterTensor& tensor) const {
  const bool is_a = tensor.kind == AdapterTensor::Kind::a;
  return tensor_in_memory(tensor.name, tensor.stored_shape(),
                          tensor.to_stored(is_a ? values_of_a(tensor) : values_of_b(tensor)),
                          SharedPath(file_.path()));
}

}  // namespace kbit
