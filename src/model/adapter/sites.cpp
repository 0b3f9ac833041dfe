#include "model/adapter/sites.h"

#include <algorithm>

#include <fmt/format.h>

namespace kbit {
namespace {

std::string path_in_use(const std::string& path, const std::vector<std::string>& others,
                        const TensorIndex& tensors) {
  const auto is_used = [&](const std::string& candidate) {
    const std::string start = fmt::format("{}{}.", kPeftPrefix, candidate);
    const auto next = tensors.lower_bound(start);
    return next != tensors.end() && next->first.starts_with(start);
  };
  const auto other = std::ranges::find_if(others, is_used);
  return other == others.end() || is_used(path) ? path : *other;
}

Site stack_site(const ModulePlan& first, int experts) {
  const bool is_down = first.spec.id.role == Role::expert_down;
  const std::string path = fmt::format("model.layers.{}.mlp.experts", first.spec.id.layer);
  Site site{.path = path,
            .parameter = path + (is_down ? ".down_proj" : ".gate_up_proj"),
            .spec = first.spec,
            .parts = is_down ? 1 : 2,
            .experts = experts};
  site.spec.rows *= site.parts;
  return site;
}

}  // namespace

std::vector<Site> sites_of(const LoadPlan& model, ExpertLayout layout, const TensorIndex& tensors) {
  const Family& family = family_named(model.family);
  const bool stacked = layout == ExpertLayout::stacked;
  std::vector<Site> sites;
  for (const ModulePlan& module : model.modules) {
    const auto [role, layer, expert] = module.spec.id;
    if (stacked && expert >= 0) {
      if (expert == 0 && role != Role::expert_up)
        sites.push_back(stack_site(module, model.spec.layers[layer].mlp.experts->count));
      continue;
    }
    std::vector<std::string> spellings = family.other_spellings(module.path);
    spellings.push_back(module.path);
    const bool is_parameter = stacked && role == Role::router;
    const std::string path =
        path_in_use(is_parameter ? fmt::format("model.layers.{}.mlp.gate", layer) : module.path,
                    spellings, tensors);
    sites.push_back({.path = path,
                     .parameter = is_parameter ? path + ".weight" : "",
                     .spec = module.spec,
                     .parts = static_cast<int>(module.parts.size()),
                     .transposed = module.transposed});
  }
  return sites;
}

bool has_stacked_tensors(const TensorIndex& tensors) {
  return std::ranges::any_of(
      tensors, [](const auto& entry) { return entry.first.ends_with(".experts.lora_A.weight"); });
}

}  // namespace kbit
