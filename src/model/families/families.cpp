#include "model/families/families.h"

#include <algorithm>
#include <array>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "model/embedding_config.h"
#include "model/families/llama.h"
#include "model/score_head.h"

namespace kbit {
namespace {

constexpr const char* kTextConfigKey = "text_config";
constexpr const char* kClassifierSuffix = "ForSequenceClassification";

/// The prefixes under which releases and classes of transformers hold a wrapper's text model.
constexpr auto kTextModelBodies = std::to_array<std::string_view>(
    {"model", "model.language_model", "language_model.model", "model.text_model"});

/// The path with `to` in place of its first components, if those are `from`.
std::string with_body(const std::string& path, std::string_view from, std::string_view to) {
  if (!path.starts_with(from) || path[from.size()] != '.') return path;
  return std::string(to) + path.substr(from.size());
}

/// What the names of a family's classes start with, such as "Llama".
std::string_view class_stem(const Family& family) {
  const std::string_view name = family.architectures.front();
  return name.substr(0, std::min(name.rfind("For"), name.rfind("LMHeadModel")));
}

/// Either level of a wrapper's config may tie the head.
bool wrapper_ties_head(const Wrapper& wrapper, const Config& outer, const Config& text,
                       bool text_default) {
  const std::string key = "tie_word_embeddings";
  return text.flag(key) || outer.get<bool>(key).value_or(wrapper.ties_head || text_default);
}

/// Published embedding models may name the causal LM class, although they have no LM head. An
/// adapter's files do not count, since they cannot change what its base holds.
bool is_embedding_model(const Family& family, const Config& config, const Repository* repository) {
  // ChatGLM's causal LMs go by the name of its base class.
  const auto is_base = [&](const std::string& name) {
    return family.is_base_model(name) && std::ranges::count(family.architectures, name) == 0;
  };
  return std::ranges::any_of(config.list<std::string>("architectures"), is_base) ||
         (repository != nullptr &&
          has_pooling_module(repository->underneath().value_or(*repository)));
}

/// Many embedding models have a decoder's weights, but let each token attend to later ones too.
void require_causal_attention(const Config& config, const Config& text) {
  const std::string key = "use_bidirectional_attention";
  if (text.json().value(key, Json()) == true) throw text.unsupported(key, "false");
  if (!config.section("auto_map").has("AutoModel") || text.flag("is_causal")) return;
  throw error(
      "the auto_map in {} gives this embedding model code of its own, which may use bidirectional "
      "attention; kbit's is causal",
      config.origin())
      .cure(R"(choose another model, or if its attention is causal too, add "is_causal": true)");
}

}  // namespace

bool lies_within(std::string_view path, std::string_view name) {
  return fmt::format(".{}.", path).find(fmt::format(".{}.", name)) != std::string::npos;
}

Config Family::text_config(const Config& config) const {
  return is_wrapped && config.has(kTextConfigKey) ? config.section(kTextConfigKey) : config;
}

Json& Family::text_config(Json& config) const {
  const auto found = config.find(kTextConfigKey);
  return is_wrapped && found != config.end() && found->is_object() ? *found : config;
}

DecoderSpec Family::spec_of(const Config& config, const Repository* repository) const {
  Config own = text_config(config);
  if (complete != nullptr && repository != nullptr) own = complete(own, *repository);
  DecoderSpec spec = describe(own.with_defaults(defaults).with_aliases(keys));
  if (is_wrapped) spec.head.tied = wrapper_ties_head(*wrapper, config, own, spec.head.tied);
  if (const auto head = ScoreHead::of(config, *this)) {
    spec.head = {.labels = head->outputs()};
  } else if (is_embedding_model(*this, config, repository)) {
    require_causal_attention(config, own);
    spec.head = {.labels = 1};
  }
  return spec;
}

std::string Family::classifier_class() const {
  return fmt::format("{}{}{}", class_stem(*this), model_type.ends_with("_text") ? "Text" : "",
                     kClassifierSuffix);
}

bool Family::is_classifier(std::string_view class_name) const {
  return class_name == classifier_class() ||
         class_name == fmt::format("{}{}", class_stem(*this), kClassifierSuffix);
}

bool Family::is_base_model(std::string_view class_name) const {
  return class_name == fmt::format("{}Model", class_stem(*this)) ||
         class_name == fmt::format("{}TextModel", class_stem(*this));
}

std::string Family::name_of(ModuleId module) const {
  const auto own = names.find(module.name);
  const std::string name =
      fmt::format(fmt::runtime(own != names.end() ? own->second : llama_name(module.name)),
                  module.layer, module.expert);
  return with_body(name, "model", body());
}

std::string_view Family::body() const {
  return is_wrapped ? wrapper->body : "model";
}

std::string Family::without_wrapper(const std::string& path) const {
  return with_body(path, body(), "model");
}

std::vector<std::string> Family::aliases_of(const std::string& path) const {
  std::vector<std::string> paths{path};
  for (const auto& [usual, other] : path_aliases) {
    for (std::string alias : std::vector(paths)) {
      const size_t at = alias.find(usual);
      if (at != std::string::npos) paths.push_back(alias.replace(at, usual.size(), other));
    }
  }
  if (wrapper != nullptr) {
    for (const std::string& alias : std::vector(paths)) {
      if (alias == llama_name(ModuleName::head)) paths.push_back("language_model." + alias);
      for (const std::string_view other : kTextModelBodies) {
        std::string moved = with_body(alias, body(), other);
        if (moved != alias) paths.push_back(std::move(moved));
      }
    }
  }
  for (const std::string& alias : std::vector(paths)) {
    constexpr std::string_view kBaseModel = "model.";
    if (alias.starts_with(kBaseModel)) paths.push_back(alias.substr(kBaseModel.size()));
  }
  paths.erase(paths.begin());
  return paths;
}

std::string_view Family::tower_of(std::string_view tensor) const {
  if (wrapper == nullptr) return {};
  const auto found = std::ranges::find_if(
      wrapper->towers, [&](std::string_view tower) { return lies_within(tensor, tower); });
  return found != wrapper->towers.end() ? *found : std::string_view();
}

std::string Family::mtp_path(const DecoderSpec& spec) const {
  return fmt::format(fmt::runtime(mtp), spec.layers.size());
}

bool Family::is_in_mtp(std::string_view tensor, const DecoderSpec& spec) const {
  return !mtp.empty() && lies_within(tensor, mtp_path(spec));
}

bool Family::is_unused(std::string_view tensor) const {
  return std::ranges::any_of(unused,
                             [&](std::string_view name) { return lies_within(tensor, name); });
}

}  // namespace kbit
