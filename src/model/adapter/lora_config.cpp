#include "model/adapter/lora_config.h"

#include <algorithm>
#include <array>
#include <string_view>

#include <nlohmann/json.hpp>

#include "base/strings.h"

namespace kbit {
namespace {

/// In the order of TrainedBiases.
constexpr auto kBiasNames = std::to_array<std::string_view>({"none", "lora_only", "all"});

/// Keys that are safe to ignore: metadata, settings that matter only in training or to
/// `init_lora_weights`, and those that PEFT ignores for the layers of transformers and
/// bitsandbytes.
constexpr auto kInertKeys = std::to_array<std::string_view>(
    {"astra_config", "corda_config", "eva_config", "loftq_config", "lora_ga_config",
     "megatron_config", "monteclora_config", "runtime_config", "use_qalora", "velora_config"});
/// PEFT's variants whose keys do not look like switches.
constexpr auto kOtherVariants =
    std::to_array<std::string_view>({"alora_invocation_tokens", "layer_replication"});

/// The values of `init_lora_weights` that leave the base's weights unchanged.
constexpr auto kPlainInits =
    std::to_array<std::string_view>({"gaussian", "eva", "orthogonal", "mica", "nora"});

/// PEFT ignores the keys that it does not know, and tools keep their own notes there. But a later
/// PEFT may add a variant, and those are switched on by `use_X`, `X_config` or a plain `true`.
bool may_change_the_arithmetic(const std::string& key, const Json& value) {
  const bool is_empty = value.is_string() ? value.get<std::string>().empty() : value.empty();
  if (is_empty || value == false || std::ranges::count(kInertKeys, key) > 0) return false;
  return value == true || key.starts_with("use_") || key.ends_with("_config") ||
         std::ranges::count(kOtherVariants, key) > 0;
}

void require_plain_lora(const Config& file) {
  const std::string type = file.get<std::string>("peft_type").value_or("LORA");
  if (type != "LORA") {
    throw error("{} has the peft_type {}, and kbit applies only LORA", file.origin(), type)
        .cure("merge the adapter into its base with PEFT, and load the result");
  }
  const Json init = file.json().value("init_lora_weights", Json());
  if (init.is_string() &&
      std::ranges::count(kPlainInits, ascii_lower(init.get<std::string>())) == 0) {
    throw error("{} has init_lora_weights {}, which rewrites the base's weights", file.origin(),
                init.dump())
        .cure("save it with PEFT's path_initial_model_for_weight_conversion, or merge it there");
  }
  const Json known = LoraConfig().to_json();
  for (const auto& [key, value] : file.json().items()) {
    if (known.contains(key) || key == "ensure_weight_tying" ||
        !may_change_the_arithmetic(key, value)) {
      continue;
    }
    throw error("{} sets {} to {:.80}, which is not supported", file.origin(), key, value.dump())
        .cure("merge the adapter into its base with PEFT, and load the result");
  }
}

ModuleChoice read_module_choice(const Config& file, const std::string& key) {
  if (file.has(key) && file.json().at(key).is_string())
    return {.regex = file.get<std::string>(key)};
  return {.names = file.list<std::string>(key)};
}

void read_trainable_tokens(const Config& file, LoraConfig& config) {
  const std::string key = "trainable_token_indices";
  if (!file.has(key)) return;
  const auto add = [&](const std::string& module, std::vector<int> ids) {
    if (!ids.empty()) config.trainable_tokens.emplace_back(module, std::move(ids));
  };
  if (!file.json().at(key).is_object()) return add("", file.list<int>(key));
  const Config lists = file.section(key);
  for (const std::string& module : lists.keys()) add(module, lists.list<int>(module));
}

TrainedBiases read_trained_biases(const Config& file) {
  const std::string name = file.get<std::string>("bias").value_or("none");
  const auto* found = std::ranges::find(kBiasNames, name);
  if (found == kBiasNames.end()) throw file.bad_value("bias", "none, lora_only or all");
  return static_cast<TrainedBiases>(found - kBiasNames.begin());
}

Json choice_as_json(const ModuleChoice& choice) {
  if (choice.regex) return *choice.regex;
  return choice.names;
}

/// Gives the shortest decimal form of a float: 0.05, not 0.0500000007.
Json number_as_json(float number) {
  return Json::parse(fmt::format("{}", number));
}

}  // namespace

bool ModuleChoice::is_all_linear() const {
  return regex && ascii_lower(*regex) == "all-linear";
}

LoraConfig LoraConfig::read(const Config& file) {
  require_plain_lora(file);
  LoraConfig config{.r = file.size("r", 8, kMaxRank),
                    .alpha = file.get<float>("lora_alpha").value_or(8),
                    .dropout = file.get<float>("lora_dropout").value_or(0),
                    .use_rslora = file.flag("use_rslora"),
                    .use_dora = file.flag("use_dora"),
                    .lora_bias = file.flag("lora_bias"),
                    .bias = read_trained_biases(file),
                    .target_modules = read_module_choice(file, "target_modules"),
                    .exclude_modules = read_module_choice(file, "exclude_modules"),
                    .target_parameters = file.list<std::string>("target_parameters"),
                    .layers_to_transform = file.list<int>("layers_to_transform"),
                    .layers_pattern = file.list<std::string>("layers_pattern"),
                    .modules_to_save = file.list<std::string>("modules_to_save"),
                    .ensure_weight_tying = file.flag("ensure_weight_tying")};
  read_trainable_tokens(file, config);
  std::erase(config.layers_pattern, "");
  const Config ranks = file.section("rank_pattern");
  for (const std::string& key : ranks.keys())
    config.rank_pattern.emplace_back(key, ranks.size(key, config.r, kMaxRank));
  const Config alphas = file.section("alpha_pattern");
  for (const std::string& key : alphas.keys())
    config.alpha_pattern.emplace_back(key, alphas.get<float>(key).value_or(config.alpha));

  if (config.dropout < 0 || config.dropout >= 1)
    throw file.bad_value("lora_dropout", "a number from 0 to below 1");
  if (config.lora_bias && config.use_dora)
    throw file.bad_value("lora_bias", "false, since use_dora is true,");
  if (config.target_modules.regex && !config.layers_to_transform.empty())
    throw file.bad_value("layers_to_transform", "null, since target_modules is a string,");
  return config;
}

Json LoraConfig::to_json() const {
  const auto or_null = [](const Json& value) { return value.empty() ? Json() : value; };
  Json ranks = Json::object();
  for (const auto& [pattern, rank] : rank_pattern) ranks.emplace(pattern, rank);
  Json alphas = Json::object();
  for (const auto& [pattern, value] : alpha_pattern) alphas.emplace(pattern, number_as_json(value));
  Json json{{"peft_type", "LORA"},
            {"task_type", is_for_sequence_classification ? "SEQ_CLS" : "CAUSAL_LM"},
            {"inference_mode", true},
            {"init_lora_weights", true},
            {"r", r},
            {"lora_alpha", number_as_json(alpha)},
            {"lora_dropout", number_as_json(dropout)},
            {"use_rslora", use_rslora},
            {"use_dora", use_dora},
            {"lora_bias", lora_bias},
            {"fan_in_fan_out", fan_in_fan_out},
            {"bias", kBiasNames.at(static_cast<size_t>(bias))},
            {"target_modules", choice_as_json(target_modules)},
            {"exclude_modules", or_null(choice_as_json(exclude_modules))},
            {"target_parameters", or_null(target_parameters)},
            {"layers_to_transform", or_null(layers_to_transform)},
            {"layers_pattern", layers_to_transform.empty() ? Json() : or_null(layers_pattern)},
            {"rank_pattern", ranks},
            {"alpha_pattern", alphas},
            {"modules_to_save", or_null(modules_to_save)}};
  // Left out when empty, since checkpoints record a digest of this object.
  for (const auto& [module, ids] : trainable_tokens) {
    Json& lists = json["trainable_token_indices"];
    (module.empty() ? lists : lists[module]) = ids;
  }
  return json;
}

}  // namespace kbit
