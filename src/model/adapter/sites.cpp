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

/// The module's other paths, and its own.
std::vector<std::string> all_paths(const Family& family, const ModulePlan& module) {
  std::vector<std::string> paths = family.aliases_of(module.path);
  paths.push_back(module.path);
  return paths;
}

Site stack_site(const Family& family, const ModulePlan& first, const TensorIndex& tensors) {
  const auto owner_of = [](std::string_view path) {
    return fmt::format("{}.experts", moe_block_path(path));
  };
  std::vector<std::string> owners = all_paths(family, first);
  for (std::string& path : owners) path = owner_of(path);
  const std::string owner =
      path_in_use(owner_of(family.experts.current_path(first.path)), owners, tensors);
  Site site{.path = owner,
            .parameter = stack_path(first.spec, owner + "."),
            .spec = first.spec,
            .parts = first.spec.group_size,
            .experts = first.spec.experts};
  site.spec.rows *= site.parts;
  return site;
}

}  // namespace

std::vector<Site> sites_of(const LoadPlan& model, ExpertLayout layout, const TensorIndex& tensors) {
  const Family& family = *model.family;
  const bool stacked = layout == ExpertLayout::stacked;
  std::vector<Site> sites;
  for (const ModulePlan& module : model.modules) {
    const ModuleSpec& spec = module.spec;
    if (!spec.is_matrix() && spec.kind != ModuleKind::norm) continue;
    if (stacked && spec.experts > 0) {
      if (spec.id.expert == 0 && spec.group_index == 0)
        sites.push_back(stack_site(family, module, tensors));
      continue;
    }
    const bool is_parameter = stacked && spec.is_router;
    const std::string path =
        path_in_use(is_parameter ? family.experts.current_path(module.path) : module.path,
                    all_paths(family, module), tensors);
    sites.push_back({.path = path,
                     .parameter = is_parameter ? path + ".weight" : "",
                     .spec = spec,
                     .parts = static_cast<int>(module.parts.size()),
                     .transposed = module.transposed && spec.experts == 0});
  }
  return sites;
}

ExpertLayout layout_of_saved(const Family& family, bool targets_parameters,
                             const TensorIndex& tensors) {
  const auto has_name_with = [&](std::string_view part) {
    return std::ranges::any_of(
        tensors, [&](const auto& entry) { return entry.first.find(part) != std::string::npos; });
  };
  if (targets_parameters || has_name_with(".experts.lora_A.")) return ExpertLayout::stacked;
  // Where PEFT does not apply `target_modules` to the experts, `up_proj` must not match theirs.
  return family.experts.peft_targets_by_module_name || has_name_with(".experts.")
             ? ExpertLayout::separate
             : ExpertLayout::stacked;
}

}  // namespace kbit
