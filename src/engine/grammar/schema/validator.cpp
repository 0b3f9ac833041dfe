#include "engine/grammar/schema/validator.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <string>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/json_numbers.h"
#include "base/utf8.h"

namespace kbit::grammar {
namespace {

bool is_multiple_of(long double number, long double factor) {
  // Decimal fractions are not exact in binary, so 0.3 is only nearly a multiple of 0.1.
  const bool is_exact = std::fmod(factor, 1) == 0;
  return std::abs(std::remainder(number, factor)) <= (is_exact ? 0 : 1e-15 * std::abs(number));
}

}  // namespace

Subschemas unlisted_property_schemas(const Subschema& schema,
                                     const std::function<bool(std::string_view)>& matches) {
  Subschemas found;
  for (const auto& [pattern, value] : schema.pattern_properties) {
    if (matches(pattern)) found.push_back(value);
  }
  if (found.empty() && schema.additional_properties != nullptr)
    found.push_back(schema.additional_properties);
  return found;
}

Subschemas Validator::property_schemas(const Subschema& schema, std::string_view name) {
  budget_.spend(1 + name.size() / 64);
  const auto matches = [&](std::string_view pattern) { return matches_(pattern, name); };
  const auto listed = schema.properties.find(name);
  if (listed == schema.properties.end()) return unlisted_property_schemas(schema, matches);
  Subschemas found{listed->second};
  for (const auto& [pattern, value] : schema.pattern_properties) {
    if (matches(pattern)) found.push_back(value);
  }
  return found;
}

bool Validator::accepts(const Subschema& schema, const Json& value) {
  constexpr int kMaxDepth = 1000;
  if (++depth_ > kMaxDepth)
    throw error("checking a value against the schema leads more than {} levels deep", kMaxDepth);
  const auto by_schema = [&](const Subschema* part) { return accepts(*part, value); };
  const auto by_choice = [&](const Choice& choice) { return accepts(choice, value); };
  const bool is_valid = accepts_own(schema, value) &&
                        std::ranges::all_of(schema.all_of, by_schema) &&
                        std::ranges::none_of(schema.none_of, by_schema) &&
                        std::ranges::all_of(schema.choices, by_choice);
  --depth_;
  return is_valid;
}

bool Validator::accepts(const Choice& choice, const Json& value) {
  const auto by_branch = [&](const Subschema* branch) { return accepts(*branch, value); };
  return choice.is_exclusive ? std::ranges::count_if(choice.branches, by_branch) == 1
                             : std::ranges::any_of(choice.branches, by_branch);
}

bool Validator::accepts_name(const Subschema& schema, std::string_view name) {
  if (schema.property_names == nullptr) return true;
  budget_.spend_on_text(name.size());
  return accepts(*schema.property_names, Json(name));
}

std::string Validator::paid_canonical_text(const Json& value) {
  std::string text = canonical_text(value);
  budget_.spend(1 + text.size() / 8);
  return text;
}

bool Validator::accepts_own(const Subschema& schema, const Json& value) {
  budget_.spend(1);
  if ((schema.types & type_of_value(value)) == 0) return false;
  if (!schema.has_limits) return true;
  if (schema.listed && !schema.listed->canonical_texts.contains(paid_canonical_text(value)))
    return false;
  if (const std::optional<long double> number = number_of(value)) {
    return schema.interval.holds(*number) &&
           (!schema.multiple_of || is_multiple_of(*number, *schema.multiple_of));
  }
  if (const auto* string = value.get_ptr<const std::string*>()) {
    budget_.spend(string->size() / 64);
    return schema.length.holds(std::ranges::count_if(*string, utf8::starts_character)) &&
           (!schema.pattern || matches_(*schema.pattern, *string));
  }
  if (value.is_array()) return accepts_array(schema, value);
  return !value.is_object() || accepts_object(schema, value);
}

bool Validator::accepts_array(const Subschema& schema, const Json& array) {
  if (!schema.item_count.holds(std::ssize(array))) return false;
  budget_.spend(array.size());
  std::set<std::string> seen;
  std::int64_t contained = 0;
  for (size_t i = 0; i < array.size(); ++i) {
    const Subschema* item = i < schema.prefix_items.size() ? schema.prefix_items[i] : schema.items;
    if (item != nullptr && !accepts(*item, array[i])) return false;
    if (schema.has_unique_items && !seen.insert(paid_canonical_text(array[i])).second) return false;
    if (schema.contains != nullptr && accepts(*schema.contains, array[i])) ++contained;
  }
  return schema.contains == nullptr || schema.contains_count.holds(contained);
}

bool Validator::accepts_object(const Subschema& schema, const Json& object) {
  if (!schema.property_count.holds(std::ssize(object))) return false;
  std::set<std::string_view> names;
  for (const auto& [name, member] : object.get_ref<const Json::object_t&>()) {
    names.insert(name);
    if (!accepts_name(schema, name)) return false;
    for (const Subschema* part : property_schemas(schema, name)) {
      if (!accepts(*part, member)) return false;
    }
  }
  budget_.spend(schema.required.size());
  return std::ranges::all_of(schema.required,
                             [&](std::string_view name) { return names.contains(name); });
}

}  // namespace kbit::grammar
