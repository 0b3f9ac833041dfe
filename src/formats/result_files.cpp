#include "formats/result_files.h"

#include <algorithm>
#include <array>

#include <fnmatch.h>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/json.h"

namespace kbit {
namespace {

constexpr const char* kTemplateFolder = "additional_chat_templates";
constexpr const char* kPoolingFolder = "1_Pooling";
constexpr const char* kNormalizeFolder = "2_Normalize";
// Files match by name, not extension: `training_args.bin` and a user's own tensors are not weights.
constexpr std::array kEntryPoints{"model.safetensors", "model.safetensors.index.json",
                                  "pytorch_model.bin", "pytorch_model.bin.index.json",
                                  "adapter_config.json"};
constexpr std::array kModelParts{"model-[0-9]*-of-[0-9]*.safetensors",
                                 "pytorch_model-[0-9]*-of-[0-9]*.bin",
                                 "consolidated.safetensors",
                                 "adapter_model.safetensors",
                                 "adapter_model.bin",
                                 "kbit_adapter.json",
                                 "config.json",
                                 "generation_config.json",
                                 "chat_template.jinja",
                                 "chat_template.json",
                                 kTemplateFolder,
                                 "tokenizer.json",
                                 "tokenizer_config.json",
                                 "tokenizer.model",
                                 "tekken.json",
                                 "special_tokens_map.json",
                                 "added_tokens.json",
                                 "modules.json",
                                 "sentence_bert_config.json",
                                 "config_sentence_transformers.json",
                                 kPoolingFolder,
                                 kNormalizeFolder};

/// Returns the value of `key` in a JSON file, or null if the file is absent or damaged.
Json listed_in(const fs::path& file, const char* key) {
  try {
    return read_json_object(file).value(key, Json());
  } catch (const Error&) {
    return {};
  }
}

}  // namespace

bool is_entry_point(const std::string& name) {
  return std::ranges::count(kEntryPoints, name) > 0;
}

bool is_model_file_name(const std::string& name) {
  const auto matches = [&](const char* pattern) { return fnmatch(pattern, name.c_str(), 0) == 0; };
  return is_entry_point(name) || std::ranges::any_of(kModelParts, matches);
}

std::set<std::string> result_files(const fs::path& folder, const std::set<std::string>& names) {
  if (std::ranges::none_of(names, is_entry_point)) return {};
  std::set<std::string> files;
  const auto add = [&](const std::string& name) {
    const bool is_own_folder =
        name == kTemplateFolder || name == kPoolingFolder || name == kNormalizeFolder;
    if (names.contains(name) && (is_own_folder || !fs::is_directory(folder / name)))
      files.insert(name);
  };
  for (const std::string& name : names) {
    if (is_model_file_name(name)) add(name);
    if (!is_entry_point(name) || !name.ends_with(".index.json")) continue;
    for (const Json& shard : listed_in(folder / name, "weight_map")) {
      if (shard.is_string()) add(shard);
    }
  }
  add("merges.txt");
  if (names.contains("merges.txt")) add("vocab.json");
  // Python files are the model's if it names a class in them, as "tokenization_x.Tokenizer".
  for (const char* config : {"config.json", "tokenizer_config.json"}) {
    for (const Json& value : listed_in(folder / config, "auto_map").flatten()) {
      if (!value.is_string()) continue;
      const auto& path = value.get_ref<const std::string&>();
      add(path.substr(0, path.find('.')) + ".py");
    }
  }
  return files;
}

}  // namespace kbit
