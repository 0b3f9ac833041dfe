#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace kbit {

/// A list of names for modules, such as `--skip-modules`. A name matches if it is a run of whole
/// components of the path of a module's weight. The time of a lookup hardly depends on the length
/// of the list, which matters with tens of thousands of experts.
class ModuleSelectors {
 public:
  struct Selector {
    std::string name;
    /// The option that gave the name.
    std::string_view option;
  };

  void add(const std::vector<std::string>& names, std::string_view option);
  std::span<const Selector> all() const { return selectors_; }

  /// The first selector that matches the module, or null.
  const Selector* find(std::string_view module) const;
  /// The selectors that match none of the modules.
  std::vector<Selector> unmatched(const std::vector<std::string>& modules) const;

 private:
  /// The places in `selectors_` of the names that match.
  std::vector<size_t> matches(std::string_view module) const;

  std::vector<Selector> selectors_;
  /// The first place of each name in `selectors_`.
  std::map<std::string, size_t, std::less<>> places_;
};

}  // namespace kbit
