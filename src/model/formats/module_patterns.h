// The lists of modules in a `quantization_config`, such as `ignore` and `modules_to_not_convert`.
// They serve plans without tensors. Once the tensors are there, those say what is quantized.
#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "model/config.h"
#include "model/loading/module_selectors.h"

namespace kbit {

struct ModulePlan;

/// Whether quantizers take a module unless they are told otherwise. They take the linear modules,
/// apart from the LM head and the routers.
bool is_usually_quantized(const ModulePlan& module);

class ModulePatterns {
 public:
  /// A pattern is a regular expression for the start of a path if it begins with `re:`, a glob if
  /// it has a `*`, and otherwise a run of whole components. `find` gives `value` for it.
  void add(const std::string& pattern, size_t value = 0);
  /// Adds the patterns that `key` lists, if any.
  void add_list(const Config& config, const std::string& key, size_t value = 0);

  /// The value of the first name that matches or, failing that, of the first other pattern.
  std::optional<size_t> find(const ModulePlan& module) const;
  bool matches(const ModulePlan& module) const { return find(module).has_value(); }

 private:
  std::optional<size_t> find_path(const std::string& path) const;

  ModuleSelectors names_;
  std::vector<size_t> values_of_names_;
  std::vector<std::pair<std::function<bool(const std::string&)>, size_t>> others_;
};

}  // namespace kbit
