#include "model/adapter/resizing.h"

#include <nlohmann/json.hpp>

#include "model/adapter/adapter_tensor.h"
#include "model/adapter/saved_head.h"

namespace kbit {
namespace {

std::vector<std::string> paths_of(const Family& family, ModuleName module) {
  std::vector<std::string> paths = family.aliases_of(family.name_of({module}));
  paths.insert(paths.begin(), family.name_of({module}));
  return paths;
}

/// Finds the embedding or the LM head among an adapter's tensors. PEFT's name for it depends on
/// what has wrapped its module.
std::optional<StoredTensor> saved_vocab_weight(const TensorIndex& tensors, const Family& family,
                                               ModuleName module) {
  for (const std::string& path : paths_of(family, module)) {
    for (const char* wrapper :
         {"original_module.", "base_layer.", "token_adapter.base_layer.", ""}) {
      const auto found = tensors.find(fmt::format("{}{}.{}weight", kPeftPrefix, path, wrapper));
      if (found != tensors.end() && found->second.shape.size() == 2) return found->second;
    }
  }
  return {};
}

/// The names of the tensors that hold a module's weight, quantized or not.
std::vector<std::string> weight_tensors_of(const TensorIndex& tensors, const std::string& path) {
  std::vector<std::string> names;
  const std::string start = path + ".";
  for (auto next = tensors.lower_bound(start);
       next != tensors.end() && next->first.starts_with(start); ++next) {
    if (next->first != start + "bias") names.push_back(next->first);
  }
  return names;
}

}  // namespace

std::optional<VocabResize> VocabResize::of(const Repository& adapter, const Architecture& base) {
  if (adapter.is_gguf()) return {};
  const TensorIndex tensors = read_adapter_tensors(adapter);
  VocabResize resizing(adapter, base);
  resizing.has_score_head_ = has_score_head(tensors);
  for (const ModuleName module : {ModuleName::head, ModuleName::embedding}) {
    const std::optional<StoredTensor> table = saved_vocab_weight(tensors, base.family, module);
    // A weight of another width belongs to another model, which the adapter's plan reports.
    if (!table || table->shape[1] != base.spec.hidden_size) continue;
    resizing.rows_ = table->shape[0];
    resizing.tables_[module] = *table;
  }
  if (resizing.rows_ == 0 || resizing.rows_ == base.spec.vocab_size) return {};
  return resizing;
}

Config VocabResize::applied_to(const Config& base) const {
  Json json = base.json();
  Json& decoder = family_->text_config(json);
  const auto own = family_->keys.find("vocab_size");
  decoder[own != family_->keys.end() ? own->second : "vocab_size"] = rows_;
  return {std::move(json), base.origin()};
}

void VocabResize::apply_to(TensorIndex& base) const {
  for (const ModuleName module : {ModuleName::embedding, ModuleName::head}) {
    if (module == ModuleName::head && has_score_head_ && !is_tied_) continue;
    const std::vector<std::string> paths = paths_of(*family_, module);
    const auto path = std::ranges::find_if(
        paths, [&](const std::string& each) { return !weight_tensors_of(base, each).empty(); });
    if (path == paths.end()) continue;
    const std::string weight = *path + ".weight";
    const std::vector<std::string> stored = weight_tensors_of(base, *path);
    if (tables_.contains(module) || is_tied_) {
      for (const std::string& name : stored) base.erase(name);
      base[weight] = tables_.contains(module) ? tables_.at(module) : tables_.begin()->second;
      base[weight].name = weight;
    } else if (stored != std::vector{weight}) {
      throw error(
          "the adapter has a vocabulary of {} tokens, but the quantized {} cannot be resized",
          rows_, *path)
          .cure("add that module to modules_to_save, and save the adapter again");
    } else if (StoredTensor& tensor = base.at(weight);
               tensor.shape.size() == 2 && tensor.shape[0] > rows_) {
      tensor.bytes = tensor.bytes.first(tensor.bytes.size() / tensor.shape[0] * rows_);
      tensor.shape[0] = rows_;
    } else {
      throw error(
          "the adapter has a vocabulary of {} tokens, but lacks the rows that this adds to {}",
          rows_, *path)
          .cure("add that module to modules_to_save, and save the adapter again");
    }
  }
}

}  // namespace kbit
