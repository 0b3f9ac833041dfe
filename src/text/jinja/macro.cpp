#include "text/jinja/macro.h"

#include <algorithm>

#include "base/error.h"
#include "text/jinja/interpreter.h"
#include "text/jinja/values/printing.h"

namespace kbit::jinja {

std::optional<Value> Macro::attribute(std::string_view name) {
  if (name == "name") return Text(definition_.name);
  if (name == "catch_varargs") return definition_.takes_varargs;
  if (name == "catch_kwargs") return definition_.takes_kwargs;
  if (name == "caller") return definition_.takes_caller;
  if (name != "arguments") return std::nullopt;
  Items names;
  for (const auto& parameter : definition_.parameters) names.emplace_back(Text(parameter.name));
  return Value::tuple(std::move(names));
}

void Macro::print(Text& out) const {
  out.append(fmt::format("<Macro '{}'>", definition_.name));
}

Value Macro::call(const Arguments& arguments) {
  const ScopePointer scope = Interpreter::open_scope(definition_.body, home_);
  bind_surplus(arguments, *scope);
  bind_parameters(arguments, scope);
  Text out;
  interpreter_.execute(definition_.body.statements, scope, out);
  return out;
}

void Macro::bind_parameters(const Arguments& arguments, const ScopePointer& scope) const {
  std::vector<const MacroDefinition::Parameter*> defaulted;
  size_t position = 0;
  for (const auto& parameter : definition_.parameters) {
    const Value* const given = position < arguments.positional.size()
                                   ? &arguments[position++]
                                   : arguments.keywords.find(parameter.name);
    if (given != nullptr) {
      scope->set(parameter.name, *given);
      continue;
    }
    scope->set(parameter.name,
               Value::undefined(fmt::format("the parameter '{}' was not given", parameter.name)));
    if (parameter.fallback) defaulted.push_back(&parameter);
  }
  // A default may use the other parameters.
  for (const auto* const parameter : defaulted) {
    scope->set(parameter->name, interpreter_.evaluate(*parameter->fallback, scope));
  }
}

void Macro::bind_surplus(const Arguments& arguments, Scope& scope) const {
  const std::span parameters(definition_.parameters);
  const std::span positional(arguments.positional);
  const size_t filled = std::min(positional.size(), parameters.size());
  if (definition_.takes_varargs) {
    const std::span rest = positional.subspan(filled);
    scope.set("varargs", Value::tuple(Items(rest.begin(), rest.end())));
  } else if (positional.size() > filled) {
    throw error("the macro '{}' takes at most {} arguments, but got {}", definition_.name, filled,
                positional.size());
  }

  if (definition_.takes_caller) {
    scope.set("caller", Value::undefined("there is no caller, as this is no 'call' block"));
  }
  Dict surplus;
  for (const auto& [name, value] : arguments.keywords.entries()) {
    Sandbox::spend(parameters.size());
    if (std::ranges::count(parameters.subspan(filled), name.as_view(),
                           &MacroDefinition::Parameter::name) > 0) {
      continue;
    }
    if (definition_.takes_caller && name.as_view() == "caller") {
      scope.set("caller", value);
    } else if (definition_.takes_kwargs) {
      surplus.set(name, value);
    } else {
      throw error("the macro '{}' has no use for the argument {}", definition_.name,
                  describe(name));
    }
  }
  if (definition_.takes_kwargs) scope.set("kwargs", std::move(surplus));
}

}  // namespace kbit::jinja
