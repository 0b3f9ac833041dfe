#include "text/jinja/template.h"

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/utf8.h"
#include "text/jinja/builtins/builtins.h"
#include "text/jinja/interpreter.h"
#include "text/jinja/syntax/parser.h"
#include "text/jinja/syntax/resolver.h"
#include "text/jinja/values/json_conversion.h"

namespace kbit::jinja {
namespace {

void define_globals(Scope& scope) {
  for (const Builtin& function : global_functions()) {
    scope.set(function.name, Sandbox::make<Function>([&function](const Arguments& arguments) {
                return function({}, arguments);
              }));
  }
}

void define_variables(Scope& scope, const Json& variables, Mark mark) {
  if (variables.is_null()) return;
  if (!variables.is_object()) {
    throw error("the variables of a template are a JSON {}, where an object is expected",
                variables.type_name());
  }
  for (const auto& [name, value] : variables.get_ref<const Json::object_t&>()) {
    scope.set(name, value_from_json(value, mark));
  }
}

Rendered to_rendered(const Text& text) {
  Rendered rendered{.text = std::string(text.view())};
  for (const Text::Run& run : text.runs()) rendered.untrusted.push_back({run.begin, run.end});
  return rendered;
}

}  // namespace

Template::Template(std::string_view source) {
  // The syntax tree can be a few hundred times the source's size. Real templates are under 30 kB.
  constexpr size_t kMaxSourceBytes = 1'000'000;
  if (source.size() > kMaxSourceBytes) {
    throw error("the template has {} bytes, and the limit is {}", source.size(), kMaxSourceBytes)
        .cure("check that it is the right file");
  }
  utf8::require_valid(source, "the template");
  Program program = parse(source);
  resolve(program);
  program_ = std::make_shared<const Program>(std::move(program));
}

Rendered Template::render(const Json& trusted_variables, const Json& untrusted_variables,
                          const Limits& limits) const {
  const Sandbox sandbox(limits);
  const ScopePointer variables = make_metered<Scope>(nullptr);
  define_globals(*variables);
  define_variables(*variables, trusted_variables, {});
  define_variables(*variables, untrusted_variables, {.untrusted = true});
  return to_rendered(Interpreter().run(*program_, variables));
}

std::string Template::render_strictly(const Json& variables,
                                      std::set<std::string>& names_read) const {
  const Sandbox sandbox{Limits()};
  const ScopePointer scope = make_metered<Scope>(nullptr);
  define_globals(*scope);
  define_variables(*scope, variables, {});
  return std::string(Interpreter(&names_read).run(*program_, scope).view());
}

}  // namespace kbit::jinja
