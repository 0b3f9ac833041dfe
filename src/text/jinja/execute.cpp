#include "text/jinja/builtins/builtins.h"
#include "text/jinja/interpreter.h"
#include "text/jinja/located_error.h"
#include "text/jinja/loop.h"
#include "text/jinja/macro.h"
#include "text/jinja/values/printing.h"

namespace kbit::jinja {

Text Interpreter::run(const Program& program, const ScopePointer& variables) {
  Text out;
  try {
    execute(program.body.statements, open_scope(program.body, variables), out);
  } catch (const Error& failure) {
    throw at_line(line_, failure);
  }
  return out;
}

ScopePointer Interpreter::open_scope(const Block& block, const ScopePointer& outer) {
  ScopePointer scope = make_metered<Scope>(outer);
  Sandbox::spend(block.unset.size());
  for (const std::string& name : block.unset) {
    if (outer->find(name) != nullptr) scope->set(name, undefined_variable(name));
  }
  return scope;
}

Flow Interpreter::execute(const Statements& statements, const ScopePointer& scope, Text& out) {
  const Sandbox::Level level;
  for (const Statement& statement : statements) {
    const int outer_line = std::exchange(line_, statement.line);
    Sandbox::spend();
    const Flow flow =
        std::visit([&](const auto& node) { return execute(node, scope, out); }, statement.node);
    line_ = outer_line;
    if (flow != Flow::onward) return flow;
  }
  return Flow::onward;
}

Flow Interpreter::execute(const Output& node, const ScopePointer& scope, Text& out) {
  const Value value = evaluate(node.value, scope);
  if (is_strict() && value.is_none()) {
    const bool is_named = node.value.kind == Expression::Kind::variable;
    throw error("{} is null", is_named ? node.value.name() : "a value to print");
  }
  append_str(out, value);
  return Flow::onward;
}

Flow Interpreter::execute(const If& node, const ScopePointer& scope, Text& out) {
  for (const If::Branch& branch : node.branches) {
    if (evaluate(branch.condition, scope).truthy()) return execute(branch.body, scope, out);
  }
  return execute(node.otherwise, scope, out);
}

Flow Interpreter::execute(const For& node, const ScopePointer& scope, Text& out) {
  return run_loop(node, evaluate(node.items, scope), 0, scope, out);
}

Flow Interpreter::run_loop(const For& node, const Value& items, size_t depth,
                           const ScopePointer& scope, Text& out) {
  Function::Body recursion;
  if (node.recursive) {
    recursion = [this, &node, depth, scope](const Arguments& arguments) -> Value {
      Text inner;
      run_loop(node, bind_arguments("loop", "iterable", arguments)[0], depth + 1, scope, inner);
      return inner;
    };
  }
  Generator* const source = Sandbox::make<Generator>(loop_items(node, items, scope));
  Loop* const loop = Sandbox::make<Loop>(*source, depth, std::move(recursion));
  // Jinja runs `else` unless the body has once run to its end, which `break` and `continue` skip.
  bool completed = false;
  while (const std::optional<Value> item = loop->advance()) {
    // Each iteration gets its own scope, so the next one does not see its variables.
    const ScopePointer pass = open_scope(node.body, scope);
    pass->set("loop", loop);
    assign(node.target, *item, pass);
    const Flow flow = execute(node.body.statements, pass, out);
    if (flow == Flow::leave_loop) break;
    completed = completed || flow == Flow::onward;
  }
  loop->finish();
  if (completed) return Flow::onward;
  return execute(node.otherwise.statements, open_scope(node.otherwise, scope), out);
}

Iterator Interpreter::loop_items(const For& node, const Value& items, const ScopePointer& scope) {
  if (!node.condition) return iterate(items);
  return [this, &node, scope, next = iterate(items)]() -> std::optional<Value> {
    while (std::optional<Value> item = next()) {
      const ScopePointer trial = make_metered<Scope>(scope);
      assign(node.target, *item, trial);
      if (evaluate(*node.condition, trial).truthy()) return item;
    }
    return std::nullopt;
  };
}

Flow Interpreter::execute(const Set& node, const ScopePointer& scope, Text& /*out*/) {
  assign(node.target, evaluate(node.value, scope), scope);
  return Flow::onward;
}

void Interpreter::assign(const Expression& target, const Value& value, const ScopePointer& scope) {
  if (target.kind == Expression::Kind::variable) {
    scope->set(target.name(), value);
  } else if (target.kind == Expression::Kind::attribute) {
    const Value owner = evaluate(target.operands[0], scope);
    auto* const space = dynamic_cast<Namespace*>(owner.object());
    if (space == nullptr) owner.reject("a namespace to set an attribute of");
    space->set(target.value, value);
  } else {
    const Items parts = items_of(value);
    if (parts.size() != target.operands.size()) {
      throw error("{} values cannot be unpacked into {} names", parts.size(),
                  target.operands.size());
    }
    for (size_t i = 0; i < parts.size(); ++i) assign(target.operands[i], parts[i], scope);
  }
}

Flow Interpreter::execute(const Capture& node, const ScopePointer& scope, Text& out) {
  const ScopePointer inner = open_scope(node.body, scope);
  Text body;
  const Flow flow = execute(node.body.statements, inner, body);
  if (flow != Flow::onward) return flow;
  inner->set(Capture::kBody, std::move(body));
  const Value result = evaluate(node.result, inner);
  if (node.target) {
    assign(*node.target, result, scope);
  } else {
    append_str(out, result);
  }
  return Flow::onward;
}

Flow Interpreter::execute(const With& node, const ScopePointer& scope, Text& out) {
  const ScopePointer inner = open_scope(node.body, scope);
  for (const Set& binding : node.bindings) {
    assign(binding.target, evaluate(binding.value, scope), inner);
  }
  return execute(node.body.statements, inner, out);
}

Flow Interpreter::execute(const MacroDefinition& node, const ScopePointer& scope, Text& /*out*/) {
  scope->set(node.name, Sandbox::make<Macro>(*this, node, scope));
  return Flow::onward;
}

Flow Interpreter::execute(const CallBlock& node, const ScopePointer& scope, Text& out) {
  append_str(out, evaluate_call(node.call, scope, Sandbox::make<Macro>(*this, node.caller, scope)));
  return Flow::onward;
}

Flow Interpreter::execute(const Generation& node, const ScopePointer& scope, Text& out) {
  // kbit computes loss masks without this tag, so the block only opens a scope.
  execute(node.body.statements, open_scope(node.body, scope), out);
  return Flow::onward;
}

}  // namespace kbit::jinja
