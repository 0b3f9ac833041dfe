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

Site stack_site(const ModuleSpec& first) {
  const std::string parameter = stacked_path_of(first.id);
  Site site{.path = parameter.substr(0, parameter.rfind('.')),
            .parameter = parameter,
            .spec = first,
            .parts = first.group_size,
            .experts = first.experts};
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
      if (spec.id.expert == 0 && spec.group_index == 0) sites.push_back(stack_site(spec));
      continue;
    }
    std::vector<std::string> aliases = family.aliases_of(module.path);
    aliases.push_back(module.path);
    const bool is_parameter = stacked && spec.is_router;
    const std::string path =
        path_in_use(is_parameter ? stacked_path_of(spec.id) : module.path, aliases, tensors);
    sites.push_back({.path = path,
                     .parameter = is_parameter ? path + ".weight" : "",
                     .spec = spec,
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
