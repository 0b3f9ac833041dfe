#include "train/data/messages.h"

#include <array>
#include <utility>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/strings.h"

namespace kbit::train {
namespace {

Error unexpected(std::string_view field, const Json& value, std::string_view expected) {
  if (value.is_null()) return error("{} is missing or null, where {} is expected", field, expected);
  return error("{} is a JSON {}, where {} is expected", field, value.type_name(), expected);
}

/// Exports often hold JSON as a string.
Json unquoted(const Json& value, std::string_view field) {
  if (!value.is_string()) return value;
  const auto& text = value.get_ref<const std::string&>();
  if (trim(text).empty()) return {};
  try {
    return parse_json(text, field);
  } catch (const Error&) {
    throw error("{} is a string that does not hold valid JSON", field);
  }
}

std::string read_role(const Json& value, std::string_view field) {
  constexpr std::array<std::pair<std::string_view, std::string_view>, 10> kRoles{{
      {"system", "system"},
      {"developer", "system"},
      {"user", "user"},
      {"human", "user"},
      {"assistant", "assistant"},
      {"gpt", "assistant"},
      {"model", "assistant"},
      {"tool", "tool"},
      {"observation", "observation"},
      {"ipython", "ipython"},
  }};
  if (!value.is_string()) throw unexpected(field, value, "a role");
  const std::string given = ascii_lower(trim(value.get_ref<const std::string&>()));
  for (const auto& [name, role] : kRoles) {
    if (name == given) return std::string(role);
  }
  throw error("{} is {}, where system, user, assistant or tool is expected", field, value.dump());
}

Json read_call(const Json& given, const std::string& field) {
  if (!given.is_object()) throw unexpected(field, given, "an object");
  const bool nested = given.contains("function");
  const Json& function = nested ? given["function"] : given;
  const std::string prefix = field + (nested ? ".function." : ".");

  const Json& name = field_of(function, "name");
  if (!name.is_string()) throw unexpected(prefix + "name", name, "text");
  // Templates encode the arguments themselves.
  Json arguments = unquoted(field_of(function, "arguments"), prefix + "arguments");
  if (arguments.is_null()) arguments = Json::object();
  if (!arguments.is_object()) throw unexpected(prefix + "arguments", arguments, "an object");

  Json call = Json::object();
  if (const Json& id = field_of(given, "id"); !id.is_null()) call["id"] = id;
  call["type"] = "function";
  call["function"] = {{"name", name}, {"arguments", std::move(arguments)}};
  return call;
}

Json read_calls(const Json& given, const std::string& field) {
  const Json list = unquoted(given, field);
  if (!list.is_null() && !list.is_array()) throw unexpected(field, list, "a list");
  Json calls = Json::array();
  for (const Json& call : list) {
    calls.push_back(read_call(call, fmt::format("{}[{}]", field, calls.size())));
  }
  return calls;
}

Json read_message(const Json& given, const std::string& field) {
  if (!given.is_object()) throw unexpected(field, given, "an object");
  const bool is_sharegpt = given.contains("from") && !given.contains("role");
  const std::string role_key = is_sharegpt ? "from" : "role";
  const std::string content_key = is_sharegpt ? "value" : "content";
  if (!field_of(given, "function_call").is_null()) {
    throw error("{}.function_call is the old form of a call, where tool_calls is expected", field);
  }

  Json message = given;
  for (const char* key : {"from", "value", "tool_calls", "function_call"}) message.erase(key);
  const std::string role = read_role(field_of(given, role_key), field + "." + role_key);
  message["role"] = role;

  // OpenAI's files switch an answer off with a weight, and Axolotl's with a flag.
  if (const Json& weight = field_of(given, "weight");
      !weight.is_null() && weight != 0 && weight != 1)
    throw error("{}.weight is {}, where 0 or 1 is expected", field, weight.dump());
  if (field_of(given, "train") == false || field_of(given, "training") == false)
    message["weight"] = 0;

  std::string reasoning;
  for (const char* key : {"reasoning_content", "thinking", "reasoning"}) {
    const Json& value = field_of(given, key);
    if (!value.is_null() && reasoning.empty()) reasoning = read_text(value, field + "." + key);
    message.erase(key);
  }
  if (!trim(reasoning).empty()) message["reasoning_content"] = reasoning;
  Json calls = read_calls(field_of(given, "tool_calls"), field + ".tool_calls");
  if (!calls.empty()) message["tool_calls"] = std::move(calls);

  const Json& content = field_of(given, content_key);
  const bool says_more = message.contains("tool_calls") || message.contains("reasoning_content");
  std::string text;
  if (is_result_role(role) && content.is_object()) {
    text = content.dump();
  } else if (!content.is_null() || !says_more) {
    text = read_text(content, field + "." + content_key);
  }
  if (role == "assistant" && !says_more && trim(text).empty()) {
    throw error("{}.{} is empty", field, content_key);
  }
  message["content"] = std::move(text);
  return message;
}

}  // namespace

const Json& field_of(const Json& object, const std::string& key) {
  static const Json kNull;
  const auto found = object.find(key);
  return found != object.end() ? *found : kNull;
}

std::string read_text(const Json& value, std::string_view field) {
  if (value.is_string()) return value.get<std::string>();
  if (value.is_number()) return value.dump();
  if (!value.is_array()) throw unexpected(field, value, "text");
  std::string text;
  for (size_t i = 0; i < value.size(); ++i) {
    const Json& part = field_of(value[i], "text");
    if (!part.is_string()) throw error("{}[{}] is not a part with text", field, i);
    text += part.get_ref<const std::string&>();
  }
  return text;
}

Json read_messages(const Json& list, std::string_view field) {
  if (!list.is_array()) throw unexpected(field, list, "a list of messages");
  Json messages = Json::array();
  for (const Json& message : list) {
    messages.push_back(read_message(message, fmt::format("{}[{}]", field, messages.size())));
  }
  return messages;
}

Json read_tools(const Json& value, std::string_view field) {
  Json tools = unquoted(value, field);
  if (!tools.is_null() && !tools.is_array()) throw unexpected(field, tools, "a list");
  for (size_t i = 0; i < tools.size(); ++i) {
    if (!tools[i].is_object()) {
      throw unexpected(fmt::format("{}[{}]", field, i), tools[i], "an object");
    }
  }
  if (tools.empty()) return {};
  return tools;
}

Json make_message(std::string_view role, std::string_view content) {
  return {{"role", role}, {"content", content}};
}

bool is_result_role(const Json& role) {
  return role == "tool" || role == "observation" || role == "ipython";
}

}  // namespace kbit::train
