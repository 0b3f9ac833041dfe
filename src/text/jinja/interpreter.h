// Runs a program by walking its tree: statements in execute.cpp, expressions in evaluate.cpp.
#pragma once

#include <cstdint>
#include <set>
#include <string>

#include "text/jinja/scope.h"
#include "text/jinja/syntax/ast.h"
#include "text/jinja/values/iteration.h"

namespace kbit::jinja {

/// An interpreter runs one rendering, inside a Sandbox.
class Interpreter {
 public:
  /// With `names_read`, the rendering is strict, as in `Template::render_strictly`.
  explicit Interpreter(std::set<std::string>* names_read = nullptr) : names_read_(names_read) {}

  /// Errors come out with the line at which they arose.
  Text run(const Program& program, const ScopePointer& variables);

  static ScopePointer open_scope(const Block& block, const ScopePointer& outer);
  Flow execute(const Statements& statements, const ScopePointer& scope, Text& out);
  Value evaluate(const Expression& expression, const ScopePointer& scope);

 private:
  Flow execute(const Output& node, const ScopePointer& scope, Text& out);
  Flow execute(const If& node, const ScopePointer& scope, Text& out);
  Flow execute(const For& node, const ScopePointer& scope, Text& out);
  Flow execute(const Set& node, const ScopePointer& scope, Text& out);
  Flow execute(const Capture& node, const ScopePointer& scope, Text& out);
  Flow execute(const With& node, const ScopePointer& scope, Text& out);
  Flow execute(const MacroDefinition& node, const ScopePointer& scope, Text& out);
  Flow execute(const CallBlock& node, const ScopePointer& scope, Text& out);
  Flow execute(const Generation& node, const ScopePointer& scope, Text& out);
  static Flow execute(Flow node, const ScopePointer& /*scope*/, Text& /*out*/) { return node; }

  Flow run_loop(const For& node, const Value& items, size_t depth, const ScopePointer& scope,
                Text& out);
  Iterator loop_items(const For& node, const Value& items, const ScopePointer& scope);
  void assign(const Expression& target, const Value& value, const ScopePointer& scope);

  bool is_strict() const { return names_read_ != nullptr; }
  /// Evaluates an expression whose result may be undefined, even in a strict rendering.
  Value evaluate_leniently(const Expression& expression, const ScopePointer& scope);
  Value compute(const Expression& expression, const ScopePointer& scope);
  Items evaluate_operands(const Expression& expression, const ScopePointer& scope);
  Value evaluate_dict(const Expression& expression, const ScopePointer& scope);
  Value evaluate_comparison(const Expression& expression, const ScopePointer& scope);
  Value evaluate_conditional(const Expression& expression, const ScopePointer& scope);
  Value evaluate_builtin(const Expression& expression, const ScopePointer& scope);
  /// `caller` is the body of the `call` block that makes the call, or null.
  Value evaluate_call(const Expression& call, const ScopePointer& scope, Object* caller);
  Arguments evaluate_arguments(const Expression& call, const ScopePointer& scope, Object* caller);

  /// The line of the innermost running statement or expression. An error leaves it unchanged.
  int line_ = 1;
  std::set<std::string>* names_read_;
};

}  // namespace kbit::jinja
