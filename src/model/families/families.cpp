#include "model/families/families.h"

#include <algorithm>
#include <array>

#include <fmt/format.h>

#include "base/strings.h"
#include "model/families/llama.h"

namespace kbit {

extern const Family kLlama, kMistral, kQwen2, kQwen3, kPhi3, kBaichuan, kChatGlm, kGlm, kGlm4,
    kGemma2, kGemma3Text, kGemma3, kGpt2, kMixtral, kQwen3Moe, kSmolLm3, kGranite;

namespace {

constexpr std::array kFamilies{
    &kLlama,  &kMistral,    &kQwen2,  &kQwen3, &kPhi3,    &kBaichuan, &kChatGlm, &kGlm,    &kGlm4,
    &kGemma2, &kGemma3Text, &kGemma3, &kGpt2,  &kMixtral, &kQwen3Moe, &kSmolLm3, &kGranite};

/// Describes a model that is not a causal LM. Empty for one that is.
std::string_view other_kind(const Config& config, const std::vector<std::string>& classes) {
  if (config.flag("is_encoder_decoder")) return "an encoder-decoder model";
  for (const std::string& name : classes) {
    if (name.ends_with("Classification") || name.ends_with("QuestionAnswering") ||
        name.ends_with("RewardModel")) {
      return "a model with a classification head";
    }
  }
  return {};
}

}  // namespace

DecoderSpec Family::spec_of(const Config& config, const Repository* repository) const {
  Config own = section.empty() ? config : config.section(std::string(section));
  if (complete != nullptr && repository != nullptr) own = complete(own, *repository);
  return describe(own.with_defaults(defaults).with_aliases(keys));
}

std::string Family::name_of(ModuleId module) const {
  const auto own = names.find(module.name);
  std::string name =
      fmt::format(fmt::runtime(own != names.end() ? own->second : llama_name(module.name)),
                  module.layer, module.expert);
  return !body.empty() && name.starts_with("model.") ? name.replace(0, name.find('.'), body) : name;
}

std::vector<std::string> Family::aliases_of(const std::string& path) const {
  std::vector<std::string> paths;
  for (const auto& [usual, other] : path_aliases) {
    const size_t at = path.find(usual);
    if (at != std::string::npos)
      paths.push_back(std::string(path).replace(at, usual.size(), other));
  }
  return paths;
}

std::string stacked_path_of(ModuleId module) {
  static const ModulePaths kPaths{
      {MoeSpec::kRouter, "model.layers.{0}.mlp.gate"},
      {MoeSpec::kExpertGate, "model.layers.{0}.mlp.experts.gate_up_proj"},
      {MoeSpec::kExpertDown, "model.layers.{0}.mlp.experts.down_proj"}};
  return fmt::format(fmt::runtime(kPaths.at(module.name)), module.layer);
}

const Family& family_named(std::string_view model_type) {
  const auto* found = std::ranges::find(kFamilies, model_type, &Family::model_type);
  KBIT_CHECK(found != kFamilies.end());
  return **found;
}

const Family& family_of(const Config& config) {
  const auto type = config.get<std::string>("model_type");
  if (!type) throw config.bad_value("model_type", "the name of an architecture");
  const auto classes = config.list<std::string>("architectures");
  const std::string named =
      *type + (classes.empty() ? "" : fmt::format(" ({})", fmt::join(classes, ", ")));
  if (const std::string_view kind = other_kind(config, classes); !kind.empty()) {
    throw error("the architecture {} in {} is {}, which is not supported", named, config.origin(),
                kind)
        .cure("choose a decoder-only model that generates text");
  }

  std::vector<std::string_view> types;
  for (const Family* family : kFamilies) {
    types.push_back(family->model_type);
    if (family->model_type != *type) continue;
    // Early conversions spell the class LLaMAForCausalLM.
    const auto is_listed = [&](std::string_view ours) {
      return std::ranges::count(classes, ascii_lower(ours), ascii_lower) > 0;
    };
    if (classes.empty() || std::ranges::any_of(family->architectures, is_listed)) return *family;
    throw error("the architecture {} in {} is not supported", named, config.origin())
        .cure("choose a model of the class {}", family->architectures.front());
  }
  throw error("the architecture {} in {} is not supported", named, config.origin())
      .cure("choose a model of a supported type: {}", fmt::join(types, ", "));
}

}  // namespace kbit
