#include "train/rewards/schema_validator.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <set>
#include <string_view>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/utf8.h"
#include "text/tokenizer/pattern.h"

namespace kbit::train {
namespace {

using SchemaValue = nlohmann::json;
using SchemaCheck = std::function<bool(const SchemaValue&)>;

SchemaCheck all_checks(std::vector<SchemaCheck> checks) {
  return [parts = std::move(checks)](const SchemaValue& value) {
    return std::ranges::all_of(parts, [&](const SchemaCheck& check) { return check(value); });
  };
}

/// Most keywords constrain one type of value, and accept all others.
SchemaCheck check_only(bool (SchemaValue::*applies)() const noexcept, SchemaCheck check) {
  if (!check) return {};
  return [applies, inner = std::move(check)](const SchemaValue& value) {
    return !(value.*applies)() || inner(value);
  };
}

SchemaCheck type_check(const SchemaValue& types) {
  static const std::set<std::string> kTypes{"null",   "boolean", "integer", "number",
                                            "string", "array",   "object"};
  const auto names = types.is_array() ? types.get<std::set<std::string>>()
                                      : std::set<std::string>{types.get<std::string>()};
  if (!std::ranges::includes(kTypes, names)) throw error("{} is not a JSON type", types.dump());
  return [names](const SchemaValue& value) {
    const bool is_integer = value.is_number() && std::fmod(value.get<long double>(), 1) == 0;
    return names.contains(value.type_name()) || (is_integer && names.contains("integer"));
  };
}

SchemaCheck number_check(const std::string& keyword, const SchemaValue& argument) {
  const auto against = [&](auto holds) -> SchemaCheck {
    if (!argument.is_number()) throw error("{} must be a number", keyword);
    return [holds, bound = argument.get<long double>()](const SchemaValue& value) {
      return holds(value.get<long double>(), bound);
    };
  };
  if (keyword == "minimum") return against(std::greater_equal());
  if (keyword == "maximum") return against(std::less_equal());
  if (keyword == "exclusiveMinimum") return against(std::greater());
  if (keyword == "exclusiveMaximum") return against(std::less());
  if (keyword != "multipleOf") return {};
  return against([](long double number, long double factor) {
    // Decimal fractions are not exact in binary, so 0.3 is only nearly a multiple of 0.1.
    const bool is_exact = std::fmod(factor, 1) == 0;
    return std::abs(std::remainder(number, factor)) <= (is_exact ? 0 : 1e-15 * std::abs(number));
  });
}

/// Compiles the keywords "min" or "max" followed by `suffix`.
SchemaCheck size_check(const std::string& keyword, const std::string& suffix,
                       const SchemaValue& argument) {
  const bool is_minimum = keyword == "min" + suffix;
  if (!is_minimum && keyword != "max" + suffix) return {};
  return [is_minimum, bound = argument.get<std::int64_t>()](const SchemaValue& value) {
    const std::int64_t size =
        value.is_string()
            ? std::ranges::count_if(value.get_ref<const std::string&>(), utf8::starts_character)
            : std::ssize(value);
    return is_minimum ? size >= bound : size <= bound;
  };
}

SchemaCheck string_check(const std::string& keyword, const SchemaValue& argument) {
  if (keyword != "pattern") return size_check(keyword, "Length", argument);
  return [pattern = text::Pattern::python_regex(argument.get<std::string>())](
             const SchemaValue& value) { return pattern.occurs_in(value.get<std::string>()); };
}

SchemaCheck required_check(const SchemaValue& argument) {
  return [names = argument.get<std::vector<std::string>>()](const SchemaValue& value) {
    return std::ranges::all_of(names, [&](const std::string& key) { return value.contains(key); });
  };
}

SchemaCheck value_check(const std::string& keyword, const SchemaValue& argument) {
  if (keyword == "type") return type_check(argument);
  if (keyword == "const")
    return [&argument](const SchemaValue& value) { return value == argument; };
  if (keyword != "enum") return {};
  return [choices = argument.get<std::vector<SchemaValue>>()](const SchemaValue& value) {
    return std::ranges::count(choices, value) > 0;
  };
}

}  // namespace

SchemaValidator::SchemaValidator(nlohmann::json schema) : schema_(std::move(schema)) {
  root_ = compile(schema_);
}

SchemaValidator::Check SchemaValidator::compile(const Value& schema) {
  if (schema.is_boolean()) return [verdict = schema.get<bool>()](const Value&) { return verdict; };
  if (!schema.is_object()) throw error("a schema must be an object, not {}", schema.type_name());
  std::vector<Check> checks;
  for (const auto& [keyword, argument] : schema.items()) {
    if (keyword.starts_with("unevaluated") || keyword == "$dynamicRef" ||
        keyword == "$recursiveRef") {
      throw error("the keyword {} is not supported", keyword);
    }
    try {
      for (const Check& check :
           {value_check(keyword, argument), compile_applicator(keyword, schema),
            check_only(&Value::is_number, number_check(keyword, argument)),
            check_only(&Value::is_string, string_check(keyword, argument)),
            check_only(&Value::is_array, compile_for_arrays(keyword, schema)),
            check_only(&Value::is_object, compile_for_objects(keyword, schema))}) {
        if (check) checks.push_back(check);
      }
    } catch (const Value::exception&) {
      throw error("the keyword {} has the invalid value {}", keyword, argument.dump());
    }
  }
  checks.push_back(check_only(&Value::is_object, compile_properties(schema)));
  // OpenAPI's `nullable` is accepted here as it is in constrained decoding.
  return [all = all_checks(std::move(checks)),
          is_nullable = schema.value("nullable", Value()) == true](const Value& value) {
    return (is_nullable && value.is_null()) || all(value);
  };
}

SchemaValidator::Check SchemaValidator::compile_reference(const std::string& reference) {
  if (reference != "#" && !reference.starts_with("#/"))
    throw error("the reference {} is not a path within the schema", reference);
  const auto [entry, is_new] = references_.try_emplace(reference);
  if (is_new) entry->second = compile(schema_.at(Value::json_pointer(reference.substr(1))));
  return [this, reference, target = &entry->second](const Value& value) {
    constexpr int kMaxDepth = 200;
    if (++depth_ > kMaxDepth) {
      depth_ = 0;
      throw error("the reference {} is followed more than {} levels deep", reference, kMaxDepth);
    }
    const bool verdict = (*target)(value);
    --depth_;
    return verdict;
  };
}

SchemaValidator::Check SchemaValidator::compile_applicator(const std::string& keyword,
                                                           const Value& schema) {
  const Value& argument = schema.at(keyword);
  if (keyword == "$ref") return compile_reference(argument.get<std::string>());
  if (keyword == "not") return std::not_fn(compile(argument));
  if (keyword == "if") {
    const auto branch = [&](const char* name) {
      return schema.contains(name) ? compile(schema.at(name)) : all_checks({});
    };
    return [condition = compile(argument), then = branch("then"), otherwise = branch("else")](
               const Value& value) { return condition(value) ? then(value) : otherwise(value); };
  }
  if (keyword != "allOf" && keyword != "anyOf" && keyword != "oneOf") return {};
  std::vector<Check> parts;
  for (const Value& part : argument.get_ref<const Value::array_t&>())
    parts.push_back(compile(part));
  if (keyword == "allOf") return all_checks(std::move(parts));
  return [parts, is_exclusive = keyword == "oneOf"](const Value& value) {
    const auto count = std::ranges::count_if(parts, [&](const Check& part) { return part(value); });
    return is_exclusive ? count == 1 : count > 0;
  };
}

SchemaValidator::Check SchemaValidator::compile_for_arrays(const std::string& keyword,
                                                           const Value& schema) {
  const Value& argument = schema.at(keyword);
  if (keyword == "uniqueItems" && argument.get<bool>()) {
    return [](const Value& value) {
      return std::set<Value>(value.begin(), value.end()).size() == value.size();
    };
  }
  if (keyword == "contains") {
    return [item = compile(argument), least = schema.value("minContains", std::int64_t{1}),
            most = schema.value("maxContains", INT64_MAX)](const Value& value) {
      const std::int64_t count = std::count_if(value.begin(), value.end(), item);
      return count >= least && count <= most;
    };
  }
  // Before draft 2020-12, `prefixItems` and `items` were called `items` and `additionalItems`.
  const bool is_older = schema.value("items", Value()).is_array();
  const char* const prefix = is_older ? "items" : "prefixItems";
  if (keyword == prefix) {
    std::vector<Check> items;
    for (const Value& item : argument.get_ref<const Value::array_t&>())
      items.push_back(compile(item));
    return [items](const Value& value) {
      for (size_t i = 0; i < std::min(items.size(), value.size()); ++i) {
        if (!items[i](value[i])) return false;
      }
      return true;
    };
  }
  if (keyword != (is_older ? "additionalItems" : "items"))
    return size_check(keyword, "Items", argument);
  return [item = compile(argument),
          first = std::ssize(schema.value(prefix, Value()))](const Value& value) {
    return std::all_of(value.begin() + std::min(first, std::ssize(value)), value.end(), item);
  };
}

SchemaValidator::Check SchemaValidator::compile_for_objects(const std::string& keyword,
                                                            const Value& schema) {
  const Value& argument = schema.at(keyword);
  if (keyword == "required") return required_check(argument);
  if (keyword == "propertyNames") {
    return [name = compile(argument)](const Value& value) {
      return std::ranges::all_of(value.get_ref<const Value::object_t&>(),
                                 [&](const auto& member) { return name(Value(member.first)); });
    };
  }
  if (keyword != "dependentRequired" && keyword != "dependentSchemas" && keyword != "dependencies")
    return size_check(keyword, "Properties", argument);
  std::vector<Check> checks;
  for (const auto& member : argument.get_ref<const Value::object_t&>()) {
    const Value& needed = member.second;
    checks.emplace_back(
        [key = member.first, check = needed.is_array() ? required_check(needed) : compile(needed)](
            const Value& value) { return !value.contains(key) || check(value); });
  }
  return all_checks(std::move(checks));
}

SchemaValidator::Check SchemaValidator::compile_properties(const Value& schema) {
  std::map<std::string, Check> named;
  std::vector<std::pair<text::Pattern, Check>> patterned;
  for (const std::string_view keyword : {"properties", "patternProperties"}) {
    const auto found = schema.find(keyword);
    if (found == schema.end()) continue;
    if (!found->is_object()) throw error("{} must be an object", keyword);
    for (const auto& [key, part] : found->items()) {
      if (keyword == "properties") {
        named[key] = compile(part);
      } else {
        patterned.emplace_back(text::Pattern::python_regex(key), compile(part));
      }
    }
  }
  const auto rest = schema.find("additionalProperties");
  return [named, patterned,
          other = rest == schema.end() ? all_checks({}) : compile(*rest)](const Value& value) {
    for (const auto& [key, member] : value.items()) {
      bool is_described = named.contains(key);
      if (is_described && !named.at(key)(member)) return false;
      for (const auto& [pattern, check] : patterned) {
        if (!pattern.occurs_in(key)) continue;
        if (!check(member)) return false;
        is_described = true;
      }
      if (!is_described && !other(member)) return false;
    }
    return true;
  };
}

}  // namespace kbit::train
