#include "model/adapter/targets.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include <fmt/format.h>

#include "model/adapter/matching.h"

namespace kbit {
namespace {

std::string last_part(std::string_view path) {
  return std::string(suffixes_of(path).back());
}

void add_once(std::vector<std::string>& names, const std::string& name) {
  if (std::ranges::count(names, name) == 0) names.push_back(name);
}

template <class T>
void set_pattern(ByPattern<T>& values, const std::string& pattern, T value) {
  const auto found = std::ranges::find(values, pattern, &ByPattern<T>::value_type::first);
  (found != values.end() ? *found : values.emplace_back()) = {pattern, value};
}

/// Whether PEFT applies `target_modules` to the site.
bool is_named_as_module(const Site& site, const Family& family) {
  return site.parameter.empty() || family.experts.peft_targets_by_module_name;
}

/// The last parts of the paths that the site's matrices have, or had before they were stacked.
std::vector<std::string> module_names(const Site& site, const Family& family) {
  if (site.experts == 0) return {last_part(site.path)};
  std::vector<std::string> names{last_part(family.name_of(site.spec.id))};
  if (site.parts == 2) names.push_back(last_part(family.name_of(site.spec.id.sibling(1))));
  return names;
}

std::vector<std::string> implied_targets(const LoraConfig& config, const std::vector<Site>& sites,
                                         const Family& family) {
  const bool all = config.target_modules.is_all_linear();
  const TargetRules rules(config);
  std::vector<std::string> names;
  for (const Site& site : sites) {
    const ModuleSpec& spec = site.spec;
    const bool is_implied =
        all ? spec.kind == ModuleKind::linear && spec.id.name != ModuleName::head
            : spec.is_default_lora_target;
    if (!is_implied || !is_named_as_module(site, family) || rules.saves(site.path)) continue;
    for (const std::string& name : module_names(site, family)) {
      if (std::ranges::count(family.refused_targets, name) == 0) add_once(names, name);
    }
  }
  return names;
}

void move_to_parameters(LoraConfig& config, const std::vector<Site>& sites, const Family& family) {
  std::set<std::string_view> modules;
  std::set<std::string_view> parameters;
  std::map<std::string, const Site*> renamed;
  for (const Site& site : sites) {
    for (const std::string_view suffix : suffixes_of(site.key()))
      (site.parameter.empty() ? modules : parameters).insert(suffix);
    if (site.parameter.empty()) continue;
    for (const std::string& name : module_names(site, family)) renamed[name] = &site;
  }

  std::set<std::string> halves;
  std::vector<std::string> both_halves;
  for (const std::string& name : std::exchange(config.target_modules.names, {})) {
    const auto found = renamed.find(last_part(name));
    std::string parameter;
    if (found != renamed.end()) {
      const Site& site = *found->second;
      parameter = site.experts == 0 ? name + ".weight"
                                    : name.substr(0, name.size() - found->first.size()) +
                                          last_part(site.parameter);
    }
    const bool moves = parameters.contains(parameter);
    if (!moves || modules.contains(name)) config.target_modules.names.push_back(name);
    if (!moves) continue;
    add_once(config.target_parameters, parameter);
    if (found->second->parts == 1) continue;
    halves.insert(found->first);
    both_halves = module_names(*found->second, family);
  }
  if (halves.empty()) return;
  if (halves.size() == 1) {
    throw error("of the experts' {} only {} is a target, but PEFT adapts the two as one matrix",
                fmt::join(both_halves, " and "), *halves.begin())
        .cure("target both or neither");
  }
  const std::string pattern = R"(.*\.gate_up_proj)";
  set_pattern(config.rank_pattern, pattern, 2 * config.r);
  set_pattern(config.alpha_pattern, pattern, 2 * config.alpha);
}

}  // namespace

void resolve_targets(LoraConfig& config, const std::vector<Site>& sites, const Family& family) {
  ModuleChoice& targets = config.target_modules;
  const bool has_stacks = std::ranges::any_of(sites, &Site::experts);
  if (targets.is_all_linear() ||
      (!targets.regex && targets.names.empty() && config.target_parameters.empty())) {
    targets = {implied_targets(config, sites, family)};
  }
  if (!has_stacks || !family.experts.peft_targets_by_module_name) return;
  spell_out_targets(config, sites, family);
  move_to_parameters(config, sites, family);
}

void spell_out_targets(LoraConfig& config, const std::vector<Site>& sites, const Family& family) {
  if (!config.target_modules.regex) return;
  const ChoiceMatcher matches(config.target_modules, "target_modules");
  std::vector<std::string> paths;
  for (const Site& site : sites) {
    if (site.spec.kind == ModuleKind::norm || !is_named_as_module(site, family)) continue;
    if (site.experts == 0) {
      if (matches(site.path)) paths.push_back(site.path);
      continue;
    }
    for (const std::string& name : module_names(site, family)) {
      const std::string path = fmt::format("{}.{}", site.path, name);
      if (matches(path) || matches(site.parameter)) paths.push_back(path);
    }
  }
  // A regular expression that matches nothing stays, so that it is reported.
  if (!paths.empty()) config.target_modules = {std::move(paths)};
}

void require_targets_that_peft_accepts(const LoraConfig& config, const std::vector<Site>& sites,
                                       const Family& family) {
  const TargetRules rules(config);
  for (const Site& site : sites) {
    if (std::ranges::count(family.refused_targets, last_part(site.path)) == 0 ||
        !rules.targets_module(site.path))
      continue;
    throw error("PEFT cannot load an adapter on {} in a {} model", site.path, family.model_type)
        .cure("leave it out of --lora-target-modules, as all-linear does");
  }
}

void keep_saved_modules_out_of_towers(LoraConfig& config, const std::vector<Site>& sites,
                                      const LoadPlan& model) {
  for (const std::string& entry : std::exchange(config.modules_to_save, {})) {
    const auto is_named = [&](const auto& tensor) {
      // PEFT takes an entry for every module whose path ends in it.
      return tensor.first.find(entry + ".") != std::string::npos;
    };
    const auto is_in_tower = [&](const auto& tower) {
      return std::ranges::any_of(tower.second, is_named);
    };
    const size_t before = config.modules_to_save.size();
    if (std::ranges::any_of(model.towers, is_in_tower)) {
      for (const Site& site : sites) {
        const size_t at = fmt::format(".{}.", site.path).find(fmt::format(".{}.", entry));
        if (at != std::string::npos)
          add_once(config.modules_to_save, site.path.substr(0, at + entry.size()));
      }
    }
    if (config.modules_to_save.size() == before) config.modules_to_save.push_back(entry);
  }
}

std::vector<std::string> unmatched_targets(const LoraConfig& config, const std::vector<Site>& sites,
                                           const std::vector<std::string>& other_paths) {
  std::vector<std::string_view> paths(other_paths.begin(), other_paths.end());
  std::set<std::string_view> modules;
  std::set<std::string_view> parameters;
  const auto add = [](std::set<std::string_view>& suffixes, std::string_view path) {
    for (const std::string_view suffix : suffixes_of(path)) suffixes.insert(suffix);
  };
  for (const Site& site : sites) {
    if (!site.parameter.empty()) add(parameters, site.parameter);
    if (site.parameter.empty() && site.spec.kind != ModuleKind::norm) paths.push_back(site.path);
  }
  for (const std::string_view path : paths) add(modules, path);

  std::vector<std::string> unmatched;
  const auto check = [&](bool matches, const std::string& name, std::string_view key) {
    if (!matches) unmatched.push_back(fmt::format("'{}' in {}", name, key));
  };
  const ModuleChoice& targets = config.target_modules;
  if (targets.regex) {
    check(std::ranges::any_of(paths, FullMatch(*targets.regex, "target_modules")), *targets.regex,
          "target_modules");
  }
  for (const std::string& name : targets.names)
    check(modules.contains(name), name, "target_modules");
  for (const std::string& name : config.target_parameters)
    check(parameters.contains(name), name, "target_parameters");
  for (const Site& site : sites) paths.push_back(site.path);
  for (const std::string& name : config.modules_to_save) {
    const auto is_within = [&](std::string_view path) { return lies_within(path, name); };
    check(std::ranges::any_of(paths, is_within), name, "modules_to_save");
  }
  return unmatched;
}

}  // namespace kbit
