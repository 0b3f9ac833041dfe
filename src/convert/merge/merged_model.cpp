#include "convert/merge/merged_model.h"

#include <algorithm>
#include <utility>

#include <nlohmann/json.hpp>

namespace kbit {
namespace {

bool stays_tied(const LoadPlan& plan, const Updates& updates) {
  const ModuleId table{Role::embedding};
  const ModuleId head{Role::head};
  using enum Updates::Kind;
  return plan.saves_tied() && updates.find(table, weight) == updates.find(head, weight) &&
         updates.find(table, token_rows) == updates.find(head, token_rows) &&
         updates.find(table, a) == nullptr && updates.find(head, a) == nullptr;
}

bool lacks_bias(const ModulePlan& module, const Updates& updates) {
  return !module.spec.has_bias && updates.find(module.spec.id, Updates::Kind::b_bias) != nullptr;
}

}  // namespace

MergedModel::MergedModel(const Config& base, const Repository& repository, LoadPlan stored,
                         const Updates& updates)
    : config(base), plan(std::move(stored)) {
  const Family& family = family_named(plan.family);
  Json json = base.json();
  Json& decoder = family.section.empty() ? json : json[family.section];
  if (plan.spec.head.tied && !stays_tied(plan, updates)) {
    plan.spec.head.tied = plan.modules.front().tied = plan.modules.back().tied = false;
    decoder["tie_word_embeddings"] = false;
  }
  const auto needs_bias = [&](const ModulePlan& module) { return lacks_bias(module, updates); };
  for (const ModulePlan& module : plan.modules) {
    if (needs_bias(module))
      decoder[module.spec.id.role <= Role::attention_output ? "attention_bias" : "mlp_bias"] = true;
  }
  config = Config(std::move(json), base.origin());
  if (std::ranges::none_of(plan.modules, needs_bias)) return;

  try {
    plan.spec = family.spec_of(config, &repository);
  } catch (const Error&) {
    // The family rejects those keys, so the loop below reports the missing biases.
  }
  std::map<ModuleId, bool> has_bias;
  for (const ModuleSpec& spec : modules_of(plan.spec)) has_bias[spec.id] = spec.has_bias;
  for (ModulePlan& module : plan.modules) {
    module.spec.has_bias = has_bias.at(module.spec.id);
    if (!needs_bias(module)) continue;
    throw error("the adapter's lora_bias gives {} a bias, which a {} model has no place for",
                module.name, plan.family)
        .cure("run the adapter as it is, or train one without lora_bias");
  }
}

}  // namespace kbit
