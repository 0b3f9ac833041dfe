#pragma once

#include <memory>
#include <string_view>
#include <utility>

#include <fmt/core.h>

#include "text/jinja/values/value.h"

namespace kbit::jinja {

/// The variables of one run of a block. It sees those of the blocks around, but cannot set them.
class Scope {
 public:
  explicit Scope(std::shared_ptr<const Scope> outer) : outer_(std::move(outer)) {}

  /// Null if no scope has the name.
  const Value* find(std::string_view name) const {
    Sandbox::spend(variables_.size() / 8);
    for (const auto& [known, value] : variables_) {
      if (known == name) return &value;
    }
    return outer_ ? outer_->find(name) : nullptr;
  }

  /// The characters of `name` must outlive the rendering.
  void set(std::string_view name, Value value) {
    Sandbox::spend(1 + (variables_.size() / 8));
    for (auto& [known, held] : variables_) {
      if (known == name) {
        held = std::move(value);
        return;
      }
    }
    variables_.emplace_back(name, std::move(value));
  }

 private:
  std::shared_ptr<const Scope> outer_;
  MeteredVector<std::pair<std::string_view, Value>> variables_;
};

/// Macros keep the scope that they were defined in alive.
using ScopePointer = std::shared_ptr<Scope>;

inline Value undefined_variable(std::string_view name) {
  return Value::undefined(fmt::format("'{}' is undefined", name));
}

}  // namespace kbit::jinja
