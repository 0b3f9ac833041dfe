#include "model/formats/module_patterns.h"

#include <fmt/format.h>
#include <fnmatch.h>

#include "model/adapter/matching.h"
#include "model/loading/plan.h"

namespace kbit {

bool is_usually_quantized(const ModulePlan& module) {
  const ModuleSpec& spec = module.spec;
  return spec.kind == ModuleKind::linear && spec.id.name != ModuleName::head && !spec.is_router;
}

void ModulePatterns::add(const std::string& pattern, size_t value) {
  if (pattern.starts_with("re:")) {
    others_.emplace_back(
        FullMatch(fmt::format("(?:{}).*", pattern.substr(3)), "the quantization config"), value);
  } else if (pattern.find('*') != std::string::npos) {
    const auto names_or_contains = [glob = pattern + ".*"](const std::string& path) {
      return fnmatch(glob.c_str(), (path + ".").c_str(), 0) == 0;
    };
    others_.emplace_back(names_or_contains, value);
  } else {
    names_.add({pattern}, {});
    values_of_names_.push_back(value);
  }
}

void ModulePatterns::add_list(const Config& config, const std::string& key, size_t value) {
  for (const std::string& pattern : config.list<std::string>(key)) add(pattern, value);
}

std::optional<size_t> ModulePatterns::find(const ModulePlan& module) const {
  const std::optional<size_t> value = find_path(module.path);
  return value || module.name == module.path ? value : find_path(module.name);
}

std::optional<size_t> ModulePatterns::find_path(const std::string& path) const {
  if (const ModuleSelectors::Selector* name = names_.find(path))
    return values_of_names_[name - names_.all().data()];
  for (const auto& [is_match, value] : others_) {
    if (is_match(path)) return value;
  }
  return std::nullopt;
}

}  // namespace kbit
