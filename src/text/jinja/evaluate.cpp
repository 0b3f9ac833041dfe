#include "base/error.h"
#include "text/jinja/builtins/builtins.h"
#include "text/jinja/interpreter.h"
#include "text/jinja/values/access.h"
#include "text/jinja/values/printing.h"

namespace kbit::jinja {
namespace {

void add_keyword(Arguments& arguments, const Value& name, const Value& value) {
  if (!name.is_string()) name.reject("a string as the name of an argument");
  if (arguments.keywords.find(name) != nullptr) {
    throw error("the argument {} is given twice", describe(name));
  }
  arguments.keywords.set(name, value);
}

}  // namespace

Value Interpreter::evaluate(const Expression& expression, const ScopePointer& scope) {
  Value value = evaluate_leniently(expression, scope);
  // An inline `if` without an `else` stands for nothing, as under Jinja's StrictUndefined.
  if (is_strict() && expression.kind != Expression::Kind::conditional) value.require_defined();
  return value;
}

Value Interpreter::evaluate_leniently(const Expression& expression, const ScopePointer& scope) {
  const Sandbox::Level level;
  const int outer_line = std::exchange(line_, expression.line);
  Value value = compute(expression, scope);
  line_ = outer_line;
  return value;
}

Value Interpreter::compute(const Expression& expression, const ScopePointer& scope) {
  using Kind = Expression::Kind;
  const auto operand = [&](size_t index) { return evaluate(expression.operands[index], scope); };
  switch (expression.kind) {
    case Kind::literal:
      return expression.value;
    case Kind::variable: {
      if (is_strict()) names_read_->emplace(expression.name());
      const Value* const value = scope->find(expression.name());
      return value != nullptr ? *value : undefined_variable(expression.name());
    }
    case Kind::list:
      return Value::list(evaluate_operands(expression, scope));
    case Kind::tuple:
      return Value::tuple(evaluate_operands(expression, scope));
    case Kind::dict:
      return evaluate_dict(expression, scope);
    case Kind::attribute:
      return get_attribute(operand(0), expression.value);
    case Kind::item: {
      const Value subject = operand(0);
      return get_item(subject, operand(1));
    }
    case Kind::slice: {
      const Items parts = evaluate_operands(expression, scope);
      return get_slice(parts[0], parts[1], parts[2], parts[3]);
    }
    case Kind::call:
      return evaluate_call(expression, scope, nullptr);
    case Kind::filter:
    case Kind::test:
      return evaluate_builtin(expression, scope);
    case Kind::keyword:
    case Kind::spread:
    case Kind::spread_keywords:
      return operand(0);
    case Kind::negate:
      return negate(operand(0));
    case Kind::affirm:
      return affirm(operand(0));
    case Kind::logical_not:
      return !operand(0).truthy();
    case Kind::logical_and:
    case Kind::logical_or: {
      Value left = operand(0);
      if (left.truthy() == (expression.kind == Kind::logical_or)) return left;
      return operand(1);
    }
    case Kind::binary: {
      const Value left = operand(0);
      return apply_operator(expression.operators[0], left, operand(1));
    }
    case Kind::comparison:
      return evaluate_comparison(expression, scope);
    case Kind::conditional:
      return evaluate_conditional(expression, scope);
  }
  fail_check("a known kind of expression", __FILE__, __LINE__);
}

Items Interpreter::evaluate_operands(const Expression& expression, const ScopePointer& scope) {
  Items items;
  items.reserve(expression.operands.size());
  for (const Expression& operand : expression.operands) items.push_back(evaluate(operand, scope));
  return items;
}

Value Interpreter::evaluate_dict(const Expression& expression, const ScopePointer& scope) {
  const Items parts = evaluate_operands(expression, scope);
  Dict dict;
  for (size_t i = 0; i < parts.size(); i += 2) dict.set(parts[i], parts[i + 1]);
  return dict;
}

Value Interpreter::evaluate_comparison(const Expression& expression, const ScopePointer& scope) {
  Value left = evaluate(expression.operands[0], scope);
  for (size_t i = 0; i < expression.operators.size(); ++i) {
    Value right = evaluate(expression.operands[i + 1], scope);
    if (!apply_operator(expression.operators[i], left, right).truthy()) return false;
    left = std::move(right);
  }
  return true;
}

Value Interpreter::evaluate_conditional(const Expression& expression, const ScopePointer& scope) {
  const std::vector<Expression>& parts = expression.operands;
  if (evaluate(parts[1], scope).truthy()) return evaluate(parts[0], scope);
  if (parts.size() > 2) return evaluate(parts[2], scope);
  return Value::undefined("the condition is false, and has no 'else'");
}

Value Interpreter::evaluate_builtin(const Expression& expression, const ScopePointer& scope) {
  const std::string_view name = expression.name();
  const bool accepts_undefined =
      name == "default" || name == "d" || name == "defined" || name == "undefined";
  const Value subject = accepts_undefined ? evaluate_leniently(expression.operands[0], scope)
                                          : evaluate(expression.operands[0], scope);
  const Builtin& builtin =
      expression.kind == Expression::Kind::filter ? filter_named(name) : test_named(name);
  return builtin(subject, evaluate_arguments(expression, scope, nullptr));
}

Value Interpreter::evaluate_call(const Expression& call, const ScopePointer& scope,
                                 Object* caller) {
  const Expression& target = call.operands[0];
  Value callee;
  if (target.kind == Expression::Kind::attribute) {
    // A bound method would keep its value alive until the rendering ends.
    const Value self = evaluate(target.operands[0], scope);
    if (const Builtin* const method = find_method(self, target.name())) {
      return call_method(*method, self, evaluate_arguments(call, scope, caller));
    }
    callee = get_attribute(self, target.value);
  } else {
    callee = evaluate(target, scope);
  }
  auto* const callable = dynamic_cast<Callable*>(callee.object());
  if (callable == nullptr) callee.reject("something to call");
  return callable->call(evaluate_arguments(call, scope, caller));
}

Arguments Interpreter::evaluate_arguments(const Expression& call, const ScopePointer& scope,
                                          Object* caller) {
  Arguments arguments;
  for (const Expression& argument : std::span(call.operands).subspan(1)) {
    Value value = evaluate(argument, scope);
    if (argument.kind == Expression::Kind::keyword) {
      add_keyword(arguments, argument.value, value);
    } else if (argument.kind == Expression::Kind::spread_keywords) {
      for (const auto& [name, item] : value.as_dict().entries()) add_keyword(arguments, name, item);
    } else if (argument.kind == Expression::Kind::spread) {
      const Items items = items_of(value);
      arguments.positional.insert(arguments.positional.end(), items.begin(), items.end());
    } else {
      arguments.positional.push_back(std::move(value));
    }
  }
  if (caller != nullptr) add_keyword(arguments, Text("caller"), caller);
  return arguments;
}

}  // namespace kbit::jinja
