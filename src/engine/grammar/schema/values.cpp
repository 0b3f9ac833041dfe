#include "engine/grammar/schema/values.h"

#include <cmath>
#include <map>
#include <optional>
#include <string_view>

#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/json_numbers.h"
#include "engine/grammar/numbers.h"

namespace kbit::grammar {

unsigned type_of_value(const Json& value) {
  if (const std::optional<long double> number = number_of(value))
    return *number == std::floor(*number) ? json_types::kInteger : json_types::kFraction;
  if (value.is_structured()) return value.is_array() ? json_types::kArray : json_types::kObject;
  if (value.is_null()) return json_types::kNull;
  return value.is_string() ? json_types::kString : json_types::kBoolean;
}

unsigned types_named(const Json& type) {
  namespace t = json_types;
  static const std::map<std::string, unsigned> kTypes{
      {"null", t::kNull},     {"boolean", t::kBoolean}, {"integer", t::kInteger},
      {"string", t::kString}, {"array", t::kArray},     {"number", t::kInteger | t::kFraction},
      {"object", t::kObject}};
  unsigned types = 0;
  for (const Json& name : type.is_array() ? type : Json::array({type})) {
    const auto found = name.is_string() ? kTypes.find(name.get<std::string>()) : kTypes.end();
    if (found == kTypes.end()) {
      throw error("the schema keyword 'type' has the value {}, which is not a JSON type",
                  dump_json(name))
          .cure("use null, boolean, integer, number, string, array or object");
    }
    types |= found->second;
  }
  return types;
}

std::string canonical_text(const Json& value) {
  if (const std::optional<long double> number = number_of(value)) {
    std::string spelled = dump_json(value);
    if (*number == 0) return "0";
    // An integer of any length stays exact.
    if (spelled.find_first_of(".eE") == std::string::npos) return spelled;
    const auto real = static_cast<double>(*number);
    if (real == std::floor(real)) return fmt::format("{:.0f}", real);
    const std::optional<Decimal> decimal = Decimal::of(*number);
    return decimal ? fmt::format("{:.{}f}", real, decimal->decimals) : fmt::format("{}", real);
  }
  if (!value.is_structured()) return dump_json(value);
  std::string members;
  if (value.is_array()) {
    for (const Json& item : value) members += "," + canonical_text(item);
  } else {
    std::map<std::string_view, const Json*> sorted;
    for (const auto& [key, member] : value.get_ref<const Json::object_t&>()) sorted[key] = &member;
    for (const auto& [key, member] : sorted)
      members += "," + dump_json(key) + ":" + canonical_text(*member);
  }
  members.erase(0, 1);
  return value.is_array() ? "[" + members + "]" : "{" + members + "}";
}

const Json* keyword_of(const Json& schema, const char* name) {
  const auto found = schema.find(name);
  return found != schema.end() ? &*found : nullptr;
}

}  // namespace kbit::grammar
