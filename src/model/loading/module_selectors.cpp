#include "model/loading/module_selectors.h"

#include <algorithm>

namespace kbit {

void ModuleSelectors::add(const std::vector<std::string>& names, std::string_view option) {
  for (const std::string& name : names) {
    places_.try_emplace(name, selectors_.size());
    selectors_.push_back({name, option});
  }
}

std::vector<size_t> ModuleSelectors::matches(std::string_view module) const {
  std::vector<size_t> found;
  if (places_.empty()) return found;
  const std::string path = std::string(module) + ".weight.";
  for (size_t start = 0; start < path.size(); start = path.find('.', start) + 1) {
    // The run grows by a component for as long as some name starts with it.
    for (size_t end = path.find('.', start); end != std::string::npos;
         end = path.find('.', end + 1)) {
      const std::string_view run = std::string_view(path).substr(start, end - start);
      const auto next = places_.lower_bound(run);
      if (next == places_.end() || !next->first.starts_with(run)) break;
      if (next->first == run) found.push_back(next->second);
    }
  }
  return found;
}

const ModuleSelectors::Selector* ModuleSelectors::find(std::string_view module) const {
  const std::vector<size_t> found = matches(module);
  return found.empty() ? nullptr : &selectors_[std::ranges::min(found)];
}

std::vector<ModuleSelectors::Selector> ModuleSelectors::unmatched(
    const std::vector<std::string>& modules) const {
  std::vector<bool> is_matched(selectors_.size());
  for (const std::string& module : modules) {
    for (const size_t place : matches(module)) is_matched[place] = true;
  }
  std::vector<Selector> rest;
  for (const Selector& selector : selectors_) {
    if (!is_matched[places_.at(selector.name)]) rest.push_back(selector);
  }
  return rest;
}

}  // namespace kbit
