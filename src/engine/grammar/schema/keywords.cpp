#include "engine/grammar/schema/keywords.h"

#include <algorithm>
#include <set>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/json_numbers.h"
#include "engine/grammar/schema/values.h"

namespace kbit::grammar {
namespace {

struct KeywordShape {
  std::string_view expected;
  bool (*holds)(const Json&);
};

bool is_schema_value(const Json& value) {
  return value.is_object() || value.is_boolean();
}

bool is_name_list(const Json& value) {
  return value.is_array() && std::ranges::all_of(value, &Json::is_string);
}

const std::map<std::string_view, KeywordShape>& keyword_shapes() {
  static const auto kShapes = [] {
    const KeywordShape any{"", [](const Json&) { return true; }};
    const KeywordShape schema{"a schema", is_schema_value};
    const KeywordShape list{"a list", [](const Json& v) { return v.is_array(); }};
    const KeywordShape object{"an object", [](const Json& v) { return v.is_object(); }};
    const KeywordShape string{"a string", [](const Json& v) { return v.is_string(); }};
    const KeywordShape number{"a number", [](const Json& v) { return number_of(v).has_value(); }};
    // In draft 4, an exclusive bound is a flag beside the bound.
    const KeywordShape bound{"a number",
                             [](const Json& v) { return v.is_boolean() || number_of(v); }};
    const KeywordShape count{"a whole number of at least 0", [](const Json& v) {
                               return type_of_value(v) == json_types::kInteger && number_of(v) >= 0;
                             }};
    const KeywordShape dependencies{
        "an object of schemas or lists of names", [](const Json& v) {
          return v.is_object() && std::ranges::all_of(v, [](const Json& needed) {
                   return is_schema_value(needed) || is_name_list(needed);
                 });
        }};
    return std::map<std::string_view, KeywordShape>{
        {"$ref", string},
        {"allOf", list},
        {"anyOf", list},
        {"oneOf", list},
        {"not", schema},
        {"if", schema},
        {"then", schema},
        {"else", schema},
        {"dependencies", dependencies},
        {"dependentRequired", dependencies},
        {"dependentSchemas", dependencies},
        {"nullable", any},
        {"type", any},
        {"const", any},
        {"enum", list},
        {"minimum", number},
        {"maximum", number},
        {"exclusiveMinimum", bound},
        {"exclusiveMaximum", bound},
        {"multipleOf", {"a number above 0", [](const Json& v) { return number_of(v) > 0; }}},
        {"minLength", count},
        {"maxLength", count},
        {"pattern", string},
        {"format", string},
        {"items", {"a schema", [](const Json& v) { return is_schema_value(v) || v.is_array(); }}},
        {"prefixItems", list},
        {"additionalItems", schema},
        {"minItems", count},
        {"maxItems", count},
        {"uniqueItems", {"true or false", [](const Json& v) { return v.is_boolean(); }}},
        {"contains", schema},
        {"minContains", count},
        {"maxContains", count},
        {"properties", object},
        {"patternProperties", object},
        {"additionalProperties", schema},
        {"propertyNames", schema},
        {"required", {"a list of names", is_name_list}},
        {"minProperties", count},
        {"maxProperties", count}};
  }();
  return kShapes;
}

}  // namespace

Keywords::Keywords(const Json& schema) {
  static const std::set<std::string_view> kNotImplemented{
      "$dynamicRef", "$recursiveRef", "unevaluatedItems", "unevaluatedProperties"};
  static const std::set<std::string_view> kNoLimits{"$ref",
                                                    "allOf",
                                                    "anyOf",
                                                    "oneOf",
                                                    "not",
                                                    "if",
                                                    "then",
                                                    "else",
                                                    "dependencies",
                                                    "dependentRequired",
                                                    "dependentSchemas",
                                                    "nullable",
                                                    "type"};
  if (schema.is_boolean()) return;
  if (!schema.is_object())
    throw error("a schema is a JSON {}, where an object is expected", type_name_of(schema));
  for (const auto& [keyword, value] : schema.get_ref<const Json::object_t&>()) {
    if (kNotImplemented.contains(keyword) && value != true) {
      throw error("the schema keyword '{}' is not supported", keyword)
          .cure("remove it, and check that part of the answer yourself");
    }
    const auto found = keyword_shapes().find(keyword);
    if (found == keyword_shapes().end()) continue;
    if (!found->second.holds(value))
      throw error("the schema keyword '{}' takes {}", keyword, found->second.expected);
    values_[keyword] = &value;
    has_limits_ = has_limits_ || !kNoLimits.contains(keyword);
  }
}

const Json* Keywords::operator[](std::string_view keyword) const {
  const auto found = values_.find(keyword);
  return found != values_.end() ? found->second : nullptr;
}

}  // namespace kbit::grammar
