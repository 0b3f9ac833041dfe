#include "base/json_numbers.h"

#include <algorithm>

#include <nlohmann/json.hpp>

#include "base/strings.h"

namespace kbit {
namespace {

std::string spelling_of(const Json& number) {
  return {number.get_binary().begin(), number.get_binary().end()};
}

bool holds_spelled_number(const Json& json) {
  return json.is_binary() ||
         (json.is_structured() && std::ranges::any_of(json, holds_spelled_number));
}

std::string library_dump(const Json& json) {
  return json.dump(-1, ' ', false, Json::error_handler_t::replace);
}

void append_json(std::string& text, const Json& json) {
  if (!json.is_structured()) {
    text += json.is_binary() ? spelling_of(json) : library_dump(json);
    return;
  }
  text += json.is_object() ? '{' : '[';
  for (auto member = json.begin(); member != json.end(); ++member) {
    if (member != json.begin()) text += ',';
    if (json.is_object()) text += library_dump(member.key()) + ':';
    append_json(text, *member);
  }
  text += json.is_object() ? '}' : ']';
}

}  // namespace

std::string dump_json(const Json& json) {
  if (!holds_spelled_number(json)) return library_dump(json);
  std::string text;
  append_json(text, json);
  return text;
}

std::optional<long double> number_of(const Json& json) {
  if (json.is_number()) return json.get<long double>();
  if (!json.is_binary()) return {};
  // The parser refuses a number that is too large, so only one that is too small fails here.
  return to_number<double>(spelling_of(json)).value_or(0);
}

std::string_view type_name_of(const Json& json) {
  return json.is_binary() ? "number" : json.type_name();
}

Json comparable(Json json) {
  if (json.is_structured()) {
    for (Json& member : json) member = comparable(std::move(member));
  } else if (json.is_binary() && spelling_of(json).find_first_of(".eE") != std::string::npos) {
    return static_cast<double>(number_of(json).value_or(0));
  }
  return json;
}

}  // namespace kbit
