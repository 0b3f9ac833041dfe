#include "engine/grammar/schema_keywords.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <optional>
#include <set>
#include <string>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/json_numbers.h"

namespace kbit::grammar {
namespace {

struct KeywordShape {
  std::string_view expected;
  bool (*holds)(const Json&);
};

const std::map<std::string_view, KeywordShape>& enforced_keywords() {
  static const KeywordShape kAny{"", [](const Json&) { return true; }};
  static const KeywordShape kSchema{"a schema",
                                    [](const Json& v) { return v.is_object() || v.is_boolean(); }};
  static const KeywordShape kList{"a list", [](const Json& v) { return v.is_array(); }};
  static const KeywordShape kText{"a string", [](const Json& v) { return v.is_string(); }};
  static const KeywordShape kNumber{"a number",
                                    [](const Json& v) { return number_of(v).has_value(); }};
  static const KeywordShape kCount{"a whole number of at least 0", [](const Json& v) {
                                     return v.is_number_integer() && v.get<double>() >= 0;
                                   }};
  static const std::map<std::string_view, KeywordShape> kKeywords{
      {"type", kAny},
      {"const", kAny},
      {"enum", kList},
      {"$ref", kText},
      {"allOf", kList},
      {"anyOf", kList},
      {"oneOf", kList},
      {"properties", {"an object", [](const Json& v) { return v.is_object(); }}},
      {"required",
       {"a list of names",
        [](const Json& v) { return v.is_array() && std::ranges::all_of(v, &Json::is_string); }}},
      {"additionalProperties", kSchema},
      {"items", kSchema},
      {"prefixItems", kList},
      {"minItems", kCount},
      {"maxItems", kCount},
      {"minLength", kCount},
      {"maxLength", kCount},
      {"pattern", kText},
      {"format", kText},
      {"minimum", kNumber},
      {"maximum", kNumber},
      {"exclusiveMinimum", kNumber},
      {"exclusiveMaximum", kNumber}};
  return kKeywords;
}

bool is_annotation(std::string_view keyword, const Json& value) {
  static const std::set<std::string_view> kAnnotations{
      "$comment",    "$defs",    "$id",        "$schema",     "default",
      "definitions", "examples", "deprecated", "description", "discriminator",
      "readOnly",    "title",    "writeOnly"};
  return kAnnotations.contains(keyword) || (keyword == "uniqueItems" && value == false);
}

/// Follows `$ref`s. It ignores their sibling keywords, which could only narrow the schema.
const Json& follow_references(const Json& root, const Json& schema, const TextMeter& meter) {
  const Json* at = &schema;
  for (int hops = 0; hops < 8 && keyword_of(*at, "$ref") != nullptr; ++hops) {
    const Json& reference = at->at("$ref");
    if (reference.is_string()) meter(reference.get_ref<const std::string&>().size());
    at = &resolve_reference(root, reference);
  }
  return *at;
}

/// The values of the schema's `const` or `enum`, or null if it has neither.
Json listed_values(const Json& schema) {
  if (const Json* one = keyword_of(schema, "const")) return Json::array({*one});
  const Json* all = keyword_of(schema, "enum");
  return all != nullptr && all->is_array() ? *all : Json();
}

bool differ_in_type_or_value(const Json& first, const Json& second, const TextMeter& meter) {
  if ((types_of(first) & types_of(second)) == 0) return true;
  const Json ours = comparable(listed_values(first));
  const Json theirs = comparable(listed_values(second));
  if (ours.is_null() && theirs.is_null()) return false;
  // Comparing two values takes far less than reading a byte of a reference.
  meter(dump_json(ours).size() + dump_json(theirs).size() + ours.size() * theirs.size() / 8);
  // Objects may be equal in another order.
  return !ours.is_null() && !theirs.is_null() && std::ranges::none_of(ours, [&](const Json& value) {
    return value.is_structured() || std::find(theirs.begin(), theirs.end(), value) != theirs.end();
  });
}

/// Whether `first` requires a property, and gives it values that `second` does not.
bool differ_in_a_property(const Json& root, const Json& first, const Json& second,
                          const TextMeter& meter) {
  const Json* required = keyword_of(first, "required");
  const Json* ours = keyword_of(first, "properties");
  const Json* theirs = keyword_of(second, "properties");
  if (required == nullptr || ours == nullptr || theirs == nullptr ||
      (types_of(first) & types_of(second)) != json_types::kObject) {
    return false;
  }
  return std::ranges::any_of(*required, [&](const Json& name) {
    if (!name.is_string()) return false;
    const auto& key = name.get_ref<const std::string&>();
    meter(key.size());
    return ours->contains(key) && theirs->contains(key) &&
           differ_in_type_or_value(follow_references(root, ours->at(key), meter),
                                   follow_references(root, theirs->at(key), meter), meter);
  });
}

/// Whether `value` holds a reference. Throws if one lies under an `$id` other than the root's.
bool check_references_in(const Json& value, bool is_root) {
  if (!value.is_structured()) return false;
  bool refers = keyword_of(value, "$ref") != nullptr;
  for (const Json& member : value) refers = check_references_in(member, false) || refers;
  const Json* id = keyword_of(value, "$id");
  if (refers && !is_root && id != nullptr && id->is_string() &&
      !id->get_ref<const std::string&>().starts_with('#')) {
    throw error("the schema keyword '$id' is not enforced on an inner schema that has a '$ref'")
        .cure("remove it, and let references start from the whole schema");
  }
  return refers;
}

}  // namespace

void check_reference_bases(const Json& root) {
  check_references_in(root, true);
}

const Json* keyword_of(const Json& schema, const char* name) {
  const auto found = schema.find(name);
  return found != schema.end() ? &*found : nullptr;
}

void check_keywords(const Json& schema) {
  if (schema.is_boolean()) return;
  if (!schema.is_object())
    throw error("a schema is a JSON {}, where an object is expected", type_name_of(schema));
  for (const auto& [keyword, value] : schema.get_ref<const Json::object_t&>()) {
    if (is_annotation(keyword, value)) continue;
    const auto found = enforced_keywords().find(keyword);
    if (found == enforced_keywords().end()) {
      throw error("the schema keyword '{}' is not enforced", keyword)
          .cure("remove it, and check that part of the answer yourself");
    }
    if (!found->second.holds(value))
      throw error("the schema keyword '{}' takes {}", keyword, found->second.expected);
  }
}

unsigned types_of(const Json& schema) {
  namespace t = json_types;
  static const std::map<std::string, unsigned> kTypes{
      {"null", t::kNull},     {"boolean", t::kBoolean}, {"integer", t::kInteger},
      {"string", t::kString}, {"array", t::kArray},     {"number", t::kInteger | t::kFraction},
      {"object", t::kObject}};
  const Json* type = keyword_of(schema, "type");
  if (type == nullptr) return t::kAll;
  unsigned types = 0;
  for (const Json& name : type->is_array() ? *type : Json::array({*type})) {
    const auto found = name.is_string() ? kTypes.find(name.get<std::string>()) : kTypes.end();
    if (found == kTypes.end()) {
      throw error("the schema keyword 'type' has the value {}", dump_json(name))
          .cure("use null, boolean, integer, number, string, array or object");
    }
    types |= found->second;
  }
  return types;
}

unsigned type_of_value(const Json& value) {
  if (const std::optional<long double> number = number_of(value))
    return *number == std::floor(*number) ? json_types::kInteger : json_types::kFraction;
  if (value.is_structured()) return value.is_array() ? json_types::kArray : json_types::kObject;
  if (value.is_null()) return json_types::kNull;
  return value.is_string() ? json_types::kString : json_types::kBoolean;
}

const Json& resolve_reference(const Json& root, const Json& reference) {
  try {
    const auto& text = reference.get_ref<const std::string&>();
    if (text.starts_with('#')) return root.at(Json::json_pointer(text.substr(1)));
  } catch (const Json::exception&) {
    // The error below reports it.
  }
  throw error("the schema keyword '$ref' has the value {}, which is not in the schema",
              dump_json(reference))
      .cure("point within it, as in \"#/$defs/Name\"");
}

std::string_view pattern_of_format(std::string_view format) {
  static const auto kFormats = [] {
    const std::string date =
        R"((?:[12]\d{3}-(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30))"
        R"(|(?:0[13578]|1[02])-31)|(?:[12]\d(?:0[48]|[2468][048]|[13579][26])|2000)-02-29))";
    const std::string clock = R"((?:[01]\d|2[0-3]):[0-5]\d)";
    const std::string time = clock + R"(:[0-5]\d(?:\.\d{1,6})?(?:Z|[+-])" + clock + ")";
    const std::string label = "[a-z0-9]{1,24}(?:-[a-z0-9]{1,12}){0,2}";
    const std::string host = "(?:" + label + "\\.){1,4}[a-z]{2,12}";
    const std::string octet = R"((?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d))";
    std::map<std::string_view, std::string> formats{
        {"date", date},
        {"time", time},
        {"date-time", date + "T" + time},
        {"duration", R"(P(?:\d{1,4}[YMWD]|(?:\d{1,4}D)?T(?:\d{1,4}H(?:\d\d?M)?|\d{1,4}[MS])))"},
        {"email", R"([\w+-]{1,20}(?:\.[\w+-]{1,20}){0,2}@)" + host},
        {"hostname", host},
        {"ipv4", octet + "(?:\\." + octet + "){3}"},
        {"ipv6", "[0-9a-f]{1,4}(?::[0-9a-f]{1,4}){7}"},
        {"uri", "https?://" + host + R"((?:/[\w.~/?=&+-]{0,200})?)"},
        {"uuid", "[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"}};
    for (auto& [name, pattern] : formats) pattern = "^" + pattern + "$";
    return formats;
  }();
  if (const auto found = kFormats.find(format); found != kFormats.end()) return found->second;
  std::vector<std::string_view> names;
  names.reserve(kFormats.size());
  for (const auto& [name, pattern] : kFormats) names.push_back(name);
  throw error("the schema keyword 'format' is not enforced for '{}'", format)
      .cure("use a pattern, or one of {}", fmt::join(names, ", "));
}

bool are_exclusive(const Json& root, const Json& branches, const TextMeter& meter) {
  constexpr size_t kMaxBranches = 256;
  if (branches.size() > kMaxBranches) return false;
  for (size_t i = 0; i < branches.size(); ++i) {
    for (size_t j = 0; j < i; ++j) {
      const Json& one = follow_references(root, branches[i], meter);
      const Json& other = follow_references(root, branches[j], meter);
      if (!differ_in_type_or_value(one, other, meter) &&
          !differ_in_a_property(root, one, other, meter) &&
          !differ_in_a_property(root, other, one, meter)) {
        return false;
      }
    }
  }
  return true;
}

}  // namespace kbit::grammar
