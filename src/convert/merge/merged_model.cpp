#include "convert/merge/merged_model.h"

#include <algorithm>
#include <utility>

#include <nlohmann/json.hpp>

namespace kbit {
namespace {

bool stays_tied(const LoadPlan& plan, const Updates& updates) {
  const ModuleId table{ModuleName::embedding};
  const ModuleId head{ModuleName::head};
  using enum Updates::Kind;
  return plan.saves_tied() && updates.find(table, weight) == updates.find(head, weight) &&
         updates.find(table, token_rows) == updates.find(head, token_rows) &&
         updates.find(table, a) == nullptr && updates.find(head, a) == nullptr;
}

bool lacks_bias(const ModulePlan& module, const Updates& updates) {
  return !module.spec.has_bias && updates.find(module.spec.id, Updates::Kind::b_bias) != nullptr;
}

/// Sets a key in the config, if the family then gives a bias to a module that needs one.
void enable_biases(const char* key, const Repository& repository, const Updates& updates,
                   MergedModel& model) {
  const Family& family = *model.plan.family;
  Json json = model.config.json();
  family.text_config(json)[key] = true;
  Config config(std::move(json), model.config.origin());
  DecoderSpec spec;
  try {
    spec = family.spec_of(config, &repository);
  } catch (const Error&) {
    // The family refuses the key.
    return;
  }
  std::map<ModuleId, bool> has_bias;
  for (const ModuleSpec& module : modules_of(spec)) has_bias[module.id] = module.has_bias;
  const auto gains_bias = [&](const ModulePlan& module) {
    return lacks_bias(module, updates) && has_bias.at(module.spec.id);
  };
  if (std::ranges::none_of(model.plan.modules, gains_bias)) return;
  model.config = std::move(config);
  // A wrapper may tie the head outside the text config.
  spec.head.tied = model.plan.spec.head.tied;
  model.plan.spec = std::move(spec);
  for (ModulePlan& module : model.plan.modules) module.spec.has_bias = has_bias.at(module.spec.id);
}

}  // namespace

MergedModel::MergedModel(const Config& base, const Repository& repository, LoadPlan stored,
                         const Updates& updates)
    : config(base), plan(std::move(stored)) {
  Json json = base.json();
  if (plan.spec.head.tied && !stays_tied(plan, updates)) {
    plan.spec.head.tied = plan.modules.front().tied = plan.modules.back().tied = false;
    plan.family->text_config(json)["tie_word_embeddings"] = false;
  }
  config = Config(std::move(json), base.origin());
  const auto needs_bias = [&](const ModulePlan& module) { return lacks_bias(module, updates); };
  if (std::ranges::none_of(plan.modules, needs_bias)) return;

  for (const char* key : {"attention_bias", "mlp_bias"})
    enable_biases(key, repository, updates, *this);
  for (const ModulePlan& module : plan.modules) {
    if (!needs_bias(module)) continue;
    throw error("the adapter's lora_bias gives {} a bias, which a {} model has no place for",
                module.name, plan.family->model_type)
        .cure("run the adapter as it is, or train one without lora_bias");
  }
}

}  // namespace kbit
