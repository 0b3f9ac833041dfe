#include "model/generation_config.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <random>

#include <nlohmann/json.hpp>

#include "base/strings.h"
#include "formats/gguf/reader.h"
#include "text/tokenizer/formats/gguf_tokenizer.h"

namespace kbit {
namespace {

/// transformers' default, for a checkpoint that asks for sampling.
constexpr int kDefaultTopK = 50;

constexpr auto kAppliedKeys =
    std::to_array({"do_sample", "max_length", "max_new_tokens", "min_new_tokens", "min_p",
                   "repetition_penalty", "stop_strings", "temperature", "top_k", "top_p"});

struct UnsupportedKey {
  const char* name;
  /// The number that switches the feature off, if there is one. null, false and an empty list
  /// always do.
  std::optional<double> neutral;
};

constexpr auto kUnsupportedKeys = std::to_array<UnsupportedKey>({
    {"bad_words_ids"},
    {"begin_suppress_tokens"},
    {"constraints"},
    {"dola_layers"},
    {"encoder_no_repeat_ngram_size", 0},
    {"encoder_repetition_penalty", 1},
    {"epsilon_cutoff", 0},
    {"eta_cutoff", 0},
    {"exponential_decay_length_penalty"},
    {"force_words_ids"},
    {"forced_bos_token_id"},
    {"forced_eos_token_id"},
    {"guidance_scale", 1},
    {"max_time"},
    {"min_length", 0},
    {"no_repeat_ngram_size", 0},
    {"num_beams", 1},
    {"num_return_sequences", 1},
    {"penalty_alpha", 0},
    {"sequence_bias"},
    {"suppress_tokens"},
    {"token_healing"},
    {"top_h"},
    {"typical_p", 1},
    {"watermarking_config"},
});

std::vector<std::string> find_unsupported_keys(const Config& model, const Config& generation) {
  std::vector<std::string> names;
  for (const auto& [name, neutral] : kUnsupportedKeys) {
    if (!generation.has(name)) continue;
    const Json& value = generation.json().at(name);
    if (value.empty() || value == false || (neutral && value == *neutral)) continue;
    names.emplace_back(name);
  }
  // Many checkpoints only repeat the length of their context here.
  const std::optional<int> length = generation.get<int>("max_length");
  if (length && !generation.has("max_new_tokens") &&
      *length <
          model.get<int>("max_position_embeddings").value_or(std::numeric_limits<int>::max())) {
    names.emplace_back("max_length");
  }
  return names;
}

Json gguf_sampling_keys(const gguf::Keys& keys) {
  Json json = Json::object();
  const auto copy = [&](const char* name, const char* key) {
    // The float's shortest spelling gives 0.7, where a cast would give 0.699999988.
    if (const auto value = keys.find<float>(key))
      json[name] = to_number<double>(fmt::to_string(*value)).value_or(*value);
  };
  if (keys.find<float>("general.sampling.temp") != 0.0F) {
    copy("temperature", "general.sampling.temp");
    copy("top_p", "general.sampling.top_p");
    copy("min_p", "general.sampling.min_p");
    if (const auto top_k = keys.find<std::int64_t>("general.sampling.top_k"))
      json["top_k"] = std::max<std::int64_t>(*top_k, 0);
    if (!json.empty()) json["do_sample"] = true;
  }
  copy("repetition_penalty", "general.sampling.penalty_repeat");
  if (const auto ids = keys.find<std::vector<std::int64_t>>("tokenizer.ggml.suppress_tokens"))
    json["suppress_tokens"] = *ids;
  return json;
}

}  // namespace

std::optional<Config> find_generation_config(const Repository& repository) {
  if (const auto path = repository.find("generation_config.json")) return Config::read(*path);
  if (!repository.is_gguf()) return std::nullopt;
  Json json = gguf_sampling_keys(repository.gguf().keys());
  if (const auto tokenizer = text::GgufTokenizer::of(repository)) {
    if (const std::vector<TokenId> ids = tokenizer->stop_ids(); !ids.empty())
      json["eos_token_id"] = ids;
  }
  return Config(json, repository.name());
}

Json generation_keys_in(const Config& model) {
  const Config text = model.section("text_config");
  Json keys = Json::object();
  const auto take = [&](const char* key) {
    const Config& source = model.has(key) ? model : text;
    if (source.has(key)) keys[key] = source.json().at(key);
  };
  std::ranges::for_each(kAppliedKeys, take);
  std::ranges::for_each(kUnsupportedKeys, take, &UnsupportedKey::name);
  return keys;
}

GenerationConfig::GenerationConfig(const Config& model, const std::optional<Config>& own_file) {
  const auto add_end_ids = [&](const Config& config) {
    const auto ids = config.list<int>("eos_token_id");
    end_ids_.insert(end_ids_.end(), ids.begin(), ids.end());
  };
  add_end_ids(model);
  add_end_ids(model.section("text_config"));
  const Config generation =
      own_file ? *own_file : Config(generation_keys_in(model), model.origin());
  origin_ = generation.origin();
  add_end_ids(generation);
  unsupported_keys_ = find_unsupported_keys(model, generation);
  max_tokens_ = generation.get<int>("max_new_tokens");
  min_tokens_ = generation.get<int>("min_new_tokens");
  stop_ = generation.list<std::string>("stop_strings");
  do_sample_ = generation.flag("do_sample");
  has_top_k_ = generation.has("top_k");
  defaults_ = {.repetition_penalty = generation.get<float>("repetition_penalty").value_or(1),
               .temperature = generation.get<float>("temperature").value_or(1),
               .top_k = generation.get<int>("top_k").value_or(do_sample_ ? kDefaultTopK : 0),
               .top_p = generation.get<float>("top_p").value_or(1),
               .min_p = generation.get<float>("min_p").value_or(0)};
}

GenerationConfig GenerationConfig::for_serving(const GenerateOptions& overrides) const {
  GenerationConfig served = *this;
  served.do_sample_ = true;
  served.defaults_ = {
      .repetition_penalty = overrides.repetition_penalty.value_or(defaults_.repetition_penalty),
      .temperature = overrides.temperature.value_or(defaults_.temperature),
      .top_k = overrides.top_k.value_or(has_top_k_ ? defaults_.top_k : 0),
      .top_p = overrides.top_p.value_or(defaults_.top_p),
      .min_p = overrides.min_p.value_or(defaults_.min_p)};
  served.limits_max_tokens_ = overrides.max_tokens.has_value();
  if (overrides.max_tokens) served.max_tokens_ = overrides.max_tokens;
  if (overrides.min_tokens) served.min_tokens_ = overrides.min_tokens;
  return served;
}

GenerateOptions GenerationConfig::defaults() const {
  return {.max_tokens = max_tokens_,
          .min_tokens = min_tokens_,
          .temperature = defaults_.temperature,
          .top_p = defaults_.top_p,
          .top_k = defaults_.top_k,
          .min_p = defaults_.min_p,
          .repetition_penalty = defaults_.repetition_penalty,
          .stop = stop_};
}

SamplingParams GenerationConfig::sampling(const GenerateOptions& options) const {
  const bool samples = do_sample_ || options.top_k || options.top_p || options.min_p;
  std::random_device entropy;
  const SamplingParams chosen{
      .repetition_penalty = options.repetition_penalty.value_or(defaults_.repetition_penalty),
      .temperature = options.temperature.value_or(samples ? defaults_.temperature : 0),
      .top_k = options.top_k.value_or(defaults_.top_k),
      .top_p = options.top_p.value_or(defaults_.top_p),
      .min_p = options.min_p.value_or(defaults_.min_p),
      .seed = options.seed.value_or(std::uint64_t{entropy()} << 32 | entropy())};

  const auto require = [&](bool valid, const std::string& key, const auto& given, double value,
                           std::string_view range) {
    if (valid && std::isfinite(value)) return;
    std::string option = "--" + key;
    std::ranges::replace(option, '_', '-');
    option = spell_options(option.c_str());
    if (given) throw error("{} is {:g}", option, value).cure("set it to {}", range);
    throw error("'{}' in {} is {:g}", key, origin_, value)
        .cure("set it to {}, there or with {}", range, option);
  };
  require(chosen.repetition_penalty > 0, "repetition_penalty", options.repetition_penalty,
          chosen.repetition_penalty, "more than 0 (1 for none)");
  require(chosen.temperature >= 0, "temperature", options.temperature, chosen.temperature,
          "0 (greedy) or more");
  require(chosen.top_k >= -1, "top_k", options.top_k, chosen.top_k, "1 or more (0 for no limit)");
  require(chosen.top_p >= 0 && chosen.top_p <= 1, "top_p", options.top_p, chosen.top_p,
          "between 0 and 1");
  require(chosen.min_p >= 0 && chosen.min_p <= 1, "min_p", options.min_p, chosen.min_p,
          "between 0 and 1");
  return chosen;
}

int GenerationConfig::max_tokens(const GenerateOptions& options) const {
  const int most = max_tokens_.value_or(std::numeric_limits<int>::max());
  if (options.max_tokens)
    return limits_max_tokens_ ? std::min(*options.max_tokens, most) : *options.max_tokens;
  if (most < 1) {
    throw error("'max_new_tokens' in {} is {}", origin_, most)
        .cure("set it to 1 or more, there or with --max-tokens");
  }
  return most;
}

int GenerationConfig::min_tokens(const GenerateOptions& options) const {
  if (!options.min_tokens) return std::max(0, min_tokens_.value_or(0));
  const int most = max_tokens(options);
  if (*options.min_tokens < 0 || *options.min_tokens > most) {
    throw error("min_tokens is {}, but at most {} may be generated", *options.min_tokens,
                counted(most, "token"))
        .cure("set it between 0 and max_tokens");
  }
  return *options.min_tokens;
}

std::vector<std::string> GenerationConfig::stop(const GenerateOptions& options) const {
  if (!options.stop.empty()) return options.stop;
  if (std::ranges::any_of(stop_, &std::string::empty)) {
    throw error("'stop_strings' in {} holds an empty string", origin_)
        .cure("remove it, or give others with --stop");
  }
  return stop_;
}

}  // namespace kbit
