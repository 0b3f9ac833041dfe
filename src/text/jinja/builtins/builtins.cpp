#include "text/jinja/builtins/builtins.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "text/jinja/values/numbers.h"
#include "text/jinja/values/printing.h"

namespace kbit::jinja {
namespace {

const Builtin* find_in(std::span<const Builtin> table, std::string_view name) {
  const auto found = std::ranges::find(table, name, &Builtin::name);
  return found != table.end() ? &*found : nullptr;
}

const Builtin& require_found(const Builtin* builtin, std::string_view kind, std::string_view name) {
  if (builtin == nullptr) {
    throw error("the {} '{}' is not supported", kind, name)
        .cure("check its spelling, or use a template without it");
  }
  return *builtin;
}

Value parse_default(std::string_view text) {
  if (text == "none") return {};
  if (text == "true" || text == "false") return text == "true";
  if (text.starts_with('\'')) return Text(text.substr(1, text.size() - 2));
  if (const std::optional<Integer> integer = parse_integer(text, 10)) return *integer;
  return parse_float(text).value();
}

}  // namespace

Value Builtin::operator()(const Value& self, const Arguments& arguments) const {
  if (parameters == "*") return body(self, arguments);
  return body(self, bind_arguments(name, parameters, arguments));
}

Arguments bind_arguments(std::string_view function, std::string_view parameters,
                         const Arguments& arguments) {
  Arguments bound;
  size_t keywords_used = 0;
  for (std::string_view rest = parameters; !rest.empty();) {
    const std::string_view parameter = rest.substr(0, rest.find(','));
    rest.remove_prefix(std::min(parameter.size() + 2, rest.size()));
    const std::string_view name = parameter.substr(0, parameter.find('='));
    if (bound.positional.size() < arguments.positional.size()) {
      bound.positional.push_back(arguments[bound.positional.size()]);
    } else if (const Value* const named = arguments.keywords.find(name)) {
      bound.positional.push_back(*named);
      ++keywords_used;
    } else if (name != parameter) {
      bound.positional.push_back(parse_default(parameter.substr(name.size() + 1)));
    } else {
      throw error("{}({}) is missing the argument '{}'", function, parameters, name);
    }
  }
  if (arguments.positional.size() > bound.positional.size()) {
    throw error("{}({}) got {} arguments", function, parameters, arguments.positional.size());
  }
  if (keywords_used < arguments.keywords.size()) {
    std::string names;
    for (const auto& entry : arguments.keywords.entries())
      names.append(" ").append(describe(entry.key));
    throw error("{}({}) got an unknown or repeated argument among{}", function, parameters, names);
  }
  return bound;
}

const Builtin* find_filter(std::string_view name) {
  for (const auto table : {value_filters(), text_filters(), sequence_filters()}) {
    if (const Builtin* const filter = find_in(table, name)) return filter;
  }
  return nullptr;
}

const Builtin* find_test(std::string_view name) {
  return find_in(value_tests(), name);
}

const Builtin* find_method(const Value& self, std::string_view name) {
  if (self.is_string()) return find_in(string_methods(), name);
  if (self.is_dict()) return find_in(dict_methods(), name);
  if (self.is_sequence() && self.as_sequence().indexable()) {
    return find_in(sequence_methods(), name);
  }
  return nullptr;
}

const Builtin& filter_named(std::string_view name) {
  return require_found(find_filter(name), "filter", name);
}

const Builtin& test_named(std::string_view name) {
  return require_found(find_test(name), "test", name);
}

Value call_method(const Builtin& method, const Value& self, const Arguments& arguments) {
  // Markup's versions of these escape their arguments.
  constexpr std::array<std::string_view, 4> kEscaping = {"format", "format_map", "join", "replace"};
  if (!self.is_markup()) return method(self, arguments);
  if (std::ranges::count(kEscaping, method.name) > 0) {
    throw error("the method '{}' is not supported after 'safe' or 'escape'", method.name);
  }
  Value result = method(self, arguments);
  if (result.is_string()) return result.with_markup(true);
  if (!result.is_sequence()) return result;
  Sequence parts = result.as_sequence();
  for (Value& part : parts.items) part = part.with_markup(true);
  return parts;
}

bool is_mutating_method(const Value& self, std::string_view name) {
  constexpr std::array<std::string_view, 5> kOfDict = {"clear", "pop", "popitem", "setdefault",
                                                       "update"};
  constexpr std::array<std::string_view, 8> kOfList = {"append", "clear",  "extend",  "insert",
                                                       "pop",    "remove", "reverse", "sort"};
  return (self.is_dict() && std::ranges::count(kOfDict, name) > 0) ||
         (self.is(SequenceKind::list) && std::ranges::count(kOfList, name) > 0);
}

}  // namespace kbit::jinja
