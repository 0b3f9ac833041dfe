#include "model/embedding_config.h"

#include <algorithm>
#include <array>
#include <initializer_list>
#include <utility>

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include "model/config.h"

namespace kbit {
namespace {

constexpr const char* kTransformerConfigFile = "sentence_bert_config.json";
constexpr const char* kPromptsFile = "config_sentence_transformers.json";

/// An entry of modules.json.
struct ListedModule {
  /// The class with its package, which differs between releases.
  std::string type;
  std::string folder;

  std::string_view class_name() const { return std::string_view(type).substr(type.rfind('.') + 1); }
  bool is(std::string_view name) const {
    return type.starts_with("sentence_transformers.") && class_name() == name;
  }
  std::string config_file() const { return fs::path(folder) / "config.json"; }
};

std::vector<ListedModule> listed_modules(const Repository& repository) {
  constexpr size_t kMaxBytes = 1 << 20;
  const std::optional<fs::path> path = repository.find(kModulesFile);
  if (!path) return {};
  std::vector<ListedModule> modules;
  for (const Json& entry : parse_json(read_file(*path, kMaxBytes), path->string())) {
    if (!entry.is_object()) continue;
    const Config keys(entry, path->string());
    modules.push_back(
        {keys.get<std::string>("type").value_or(""), keys.get<std::string>("path").value_or("")});
  }
  return modules;
}

void require_supported_modules(const std::vector<ListedModule>& modules, const std::string& model) {
  constexpr std::array<std::string_view, 3> kOrder{"Transformer", "Pooling", "Normalize"};
  for (size_t i = 0; i < modules.size(); ++i) {
    if (i < kOrder.size() && modules[i].is(kOrder[i]) && (i > 0 || modules[i].folder.empty()))
      continue;
    throw error("module {} in the {} of {} is {:.200}, which is not supported there", i,
                kModulesFile, model, modules[i].type)
        .cure(
            "choose a model with only a Transformer in its top folder, a Pooling and perhaps a "
            "Normalize");
  }
}

/// Any key but the `known` ones is an argument of the module that may change the embedding.
void refuse_other_keys(const Config& keys, std::initializer_list<std::string_view> known) {
  for (const auto& [key, value] : keys.json().items()) {
    if (!value.empty() && std::ranges::count(known, key) == 0)
      throw keys.unsupported(key, "absent");
  }
}

Pooling::Mode read_pooling_mode(const Config& keys) {
  // Older releases have a flag for each mode.
  constexpr auto kFlags = std::to_array<std::pair<const char*, const char*>>(
      {{"pooling_mode_cls_token", "cls"},
       {"pooling_mode_max_tokens", "max"},
       {"pooling_mode_mean_tokens", "mean"},
       {"pooling_mode_mean_sqrt_len_tokens", "mean_sqrt_len_tokens"},
       {"pooling_mode_weightedmean_tokens", "weightedmean"},
       {"pooling_mode_lasttoken", "lasttoken"}});
  std::vector<std::string> modes = keys.list<std::string>("pooling_mode");
  for (const auto& [flag, mode] : kFlags) {
    if (!keys.has("pooling_mode") && keys.flag(flag)) modes.emplace_back(mode);
  }
  const std::string named = fmt::to_string(fmt::join(modes, " and "));
  if (named == "mean" || named.empty()) return Pooling::Mode::mean;
  if (named == "lasttoken") return Pooling::Mode::last;
  if (named == "weightedmean") return Pooling::Mode::weighted_mean;
  throw error("the pooling mode in {} is {:.200}, which is not supported", keys.origin(), named)
      .cure("choose a model that pools by lasttoken, mean or weightedmean");
}

void read_tokenizer_limits(const Config& keys, EmbeddingConfig& config) {
  // A tokenizer without a limit has 1e30 here.
  const auto length = keys.json().find("model_max_length");
  if (length != keys.json().end() && length->is_number() && *length >= 1 &&
      *length < config.max_tokens)
    config.max_tokens = length->get<int>();
  if (keys.get<std::string>("truncation_side") == "left") config.truncation_side = "left";
}

void read_transformer_config(const Config& keys, EmbeddingConfig& config) {
  refuse_other_keys(keys, {"max_seq_length", "do_lower_case", "transformer_task", "unpad_inputs",
                           "modality_config", "module_output_name", "processing_kwargs"});
  keys.require("do_lower_case", "false");
  keys.require("transformer_task", R"("feature-extraction")");
  keys.require("module_output_name", R"("token_embeddings")");
  if (keys.has("max_seq_length")) config.max_tokens = keys.size("max_seq_length", {}, 1 << 30);

  const Config modalities = keys.section("modality_config");
  config.uses_chat_template = modalities.has("message");
  const Config modality = modalities.section(config.uses_chat_template ? "message" : "text");
  modality.require("method", R"("forward")");
  modality.require("method_output_name", R"("last_hidden_state")");

  const Config processing = keys.section("processing_kwargs");
  refuse_other_keys(processing, {"chat_template", "image", "audio", "video"});
  const Config chat = processing.section("chat_template");
  refuse_other_keys(chat, {"add_generation_prompt"});
  config.add_generation_prompt = chat.flag("add_generation_prompt");
}

void read_prompts(const Config& keys, EmbeddingConfig& config) {
  keys.require("model_type", R"("SentenceTransformer")");
  const Config prompts = keys.section("prompts");
  for (const std::string& name : prompts.keys())
    config.prompts[name] = prompts.get<std::string>(name).value_or("");
  if (const auto name = keys.get<std::string>("default_prompt_name")) {
    if (!config.prompts.contains(*name))
      throw keys.bad_value("default_prompt_name", "the name of one of the prompts");
    config.default_prompt = config.prompts[*name];
  }
  if (keys.has("truncate_dim")) config.truncate_dim = keys.size("truncate_dim");
}

}  // namespace

bool has_pooling_module(const Repository& repository) {
  return std::ranges::count(listed_modules(repository), "Pooling", &ListedModule::class_name) > 0;
}

bool is_embedding_config_file(std::string_view file) {
  return file == kModulesFile || file == kTransformerConfigFile || file == kPromptsFile ||
         file.ends_with("/config.json");
}

std::optional<Pooling::Mode> pooling_mode_named(std::string_view name) {
  if (name.empty()) return {};
  if (name == "last") return Pooling::Mode::last;
  if (name == "mean") return Pooling::Mode::mean;
  throw error("--pooling is '{}'", name).cure("set it to last or mean");
}

EmbeddingConfig EmbeddingConfig::read(const Repository& repository) {
  if (!has_pooling_module(repository)) return {};
  const std::vector<ListedModule> modules = listed_modules(repository);
  require_supported_modules(modules, repository.name());
  // sentence-transformers always has these two prompts.
  EmbeddingConfig config{.files = {kModulesFile},
                         .normalizes = modules.size() > 2,
                         .prompts = {{"query", ""}, {"document", ""}}};
  const auto read_own = [&](const std::string& file, bool is_required) {
    if (!is_required && !repository.has(file)) return Config(Json::object(), file);
    config.files.push_back(file);
    return Config::read(repository.require(file));
  };

  const Config pooling = read_own(modules[1].config_file(), true);
  config.mode = read_pooling_mode(pooling);
  config.includes_prompt = pooling.get<bool>("include_prompt").value_or(true);
  if (config.normalizes && !modules[2].folder.empty()) {
    const Config normalize = read_own(modules[2].config_file(), false);
    for (const char* key : {"module_input_name", "module_output_name"})
      normalize.require(key, R"("sentence_embedding")");
  }
  if (const std::optional<fs::path> path = repository.find("tokenizer_config.json"))
    read_tokenizer_limits(Config::read(*path), config);
  read_transformer_config(read_own(kTransformerConfigFile, false), config);
  read_prompts(read_own(kPromptsFile, false), config);
  return config;
}

}  // namespace kbit
