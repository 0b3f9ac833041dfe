#pragma once

#include "text/jinja/scope.h"
#include "text/jinja/syntax/ast.h"
#include "text/jinja/values/object.h"

namespace kbit::jinja {

class Interpreter;

/// A macro, or the body of a `call` block, with the scope that it was defined in.
class Macro final : public Callable {
 public:
  Macro(Interpreter& interpreter, const MacroDefinition& definition, ScopePointer home)
      : interpreter_(interpreter), definition_(definition), home_(std::move(home)) {}

  std::string_view type_name() const override { return "Macro"; }
  std::optional<Value> attribute(std::string_view name) override;
  void print(Text& out) const override;
  Value call(const Arguments& arguments) override;

 private:
  void bind_parameters(const Arguments& arguments, const ScopePointer& scope) const;
  void bind_surplus(const Arguments& arguments, Scope& scope) const;

  Interpreter& interpreter_;
  const MacroDefinition& definition_;
  ScopePointer home_;
};

}  // namespace kbit::jinja
