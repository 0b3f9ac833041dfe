#include "train/data/messages.h"

#include <array>
#include <deque>
#include <utility>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/json_numbers.h"
#include "base/strings.h"
#include "base/utf8.h"
#include "text/chat/content_parts.h"
#include "train/data/skip_flags.h"

namespace kbit::train {
namespace {

Error unexpected(std::string_view field, const Json& value, std::string_view expected) {
  if (value.is_null()) return error("{} is missing or null, where {} is expected", field, expected);
  return error("{} is a JSON {}, where {} is expected", field, type_name_of(value), expected);
}

std::string read_role(const Json& value, std::string_view field) {
  constexpr std::array<std::pair<std::string_view, std::string_view>, 18> kRoles{{
      {"system", "system"},
      {"developer", "system"},
      {"user", "user"},
      {"human", "user"},
      {"assistant", "assistant"},
      {"gpt", "assistant"},
      {"model", "assistant"},
      {"chatgpt", "assistant"},
      {"bot", "assistant"},
      {"ai", "assistant"},
      {"function_call", "function_call"},
      {"tool_call", "function_call"},
      {"tool", "tool"},
      {"function", "tool"},
      {"function_response", "tool"},
      {"tool_response", "tool"},
      {"observation", "observation"},
      {"ipython", "ipython"},
  }};
  if (!value.is_string()) throw unexpected(field, value, "a role");
  const std::string given = normalized_name(value.get_ref<const std::string&>());
  for (const auto& [name, role] : kRoles) {
    if (name == given) return std::string(role);
  }
  throw error("{} is '{}', where system, user, assistant or tool is expected", field,
              shortened(value.get_ref<const std::string&>()));
}

Json read_call(const Json& given, const std::string& field, CompatVersion compat) {
  if (!given.is_object()) throw unexpected(field, given, "an object");
  const bool nested = given.contains("function");
  const Json& function = nested ? given["function"] : given;
  const std::string prefix = field + (nested ? ".function." : ".");

  const Json& name = field_of(function, "name");
  if (!name.is_string()) throw unexpected(prefix + "name", name, "text");
  // Templates encode the arguments themselves.
  Json arguments = unquoted(field_of(function, "arguments"), prefix + "arguments", compat);
  if (arguments.is_null()) arguments = Json::object();
  if (!arguments.is_object()) throw unexpected(prefix + "arguments", arguments, "an object");
  if (field_of(function, "arguments").is_object()) {
    // Arrow gives every call the arguments of all others, as nulls.
    Json own = Json::object();
    for (const auto& [key, value] : arguments.items()) {
      if (!value.is_null()) own.get_ref<Json::object_t&>().emplace_back(key, value);
    }
    arguments = std::move(own);
  }

  Json call = Json::object();
  if (const Json& id = field_of(given, "id"); !id.is_null()) call["id"] = id;
  call["type"] = "function";
  call["function"] = {{"name", name}, {"arguments", std::move(arguments)}};
  return call;
}

Json read_calls(const Json& given, const std::string& field, CompatVersion compat) {
  const Json list = unquoted(given, field, compat);
  if (!list.is_null() && !list.is_array()) throw unexpected(field, list, "a list");
  Json calls = Json::array();
  for (const Json& call : list) {
    calls.push_back(read_call(call, fmt::format("{}[{}]", field, calls.size()), compat));
  }
  return calls;
}

/// Returns a part's text. LLaMA-Factory stores it as `value`, and Axolotl also as `content`.
const Json& text_of_part(const Json& part) {
  const Json& type = field_of(part, "type");
  const bool is_text = type == "text" || type == "thinking" || type == "reasoning";
  if (!is_text || !field_of(part, "text").is_null()) return field_of(part, "text");
  return field_of(part, field_of(part, "value").is_null() ? "content" : "value");
}

/// Moves parts of the type "thinking" or "reasoning" out of a content, into the message.
void take_thinking_parts(Json& parts, Json& message) {
  Json others = Json::array();
  for (const Json& part : parts) {
    const Json& type = field_of(part, "type");
    const Json& text = part.contains("thinking") ? part["thinking"] : text_of_part(part);
    if ((type == "thinking" || type == "reasoning") && text.is_string()) {
      message["reasoning_content"] =
          message.value("reasoning_content", "") + text.get<std::string>();
    } else {
      others.push_back(part);
    }
  }
  parts = std::move(others);
}

Json with_normalized_keys(const Json& object, const std::string& field) {
  // The keys are limited because look-up is linear, which makes this loop quadratic.
  constexpr size_t kMaxKeys = 100;
  if (object.size() > kMaxKeys) throw error("{} has more than {} keys", field, kMaxKeys);
  Json plain = Json::object();
  for (const auto& [key, value] : object.items()) {
    if (!plain.emplace(normalized_name(key), Json(value)).second)
      throw error("{} has two keys that read as '{}'", field, normalized_name(key));
  }
  return plain;
}

/// Converts ShareGPT's function_call turns and OpenAI's legacy `function_call` to `tool_calls`.
void modernize_call(Json& message, const std::string& role, const std::string& content_key,
                    const std::string& field, CompatVersion compat) {
  Json calls = field_of(message, "function_call");
  if (role == "function_call") {
    calls = unquoted(field_of(message, content_key), field + "." + content_key, compat);
    if (calls.is_null()) throw error("{}.{} is empty", field, content_key);
    message.erase(content_key);
  }
  if (calls.is_null()) return;
  if (!field_of(message, "tool_calls").empty())
    throw error("{} has both a function_call and tool_calls", field);
  message["tool_calls"] = calls.is_array() ? calls : Json::array({calls});
}

/// Applies the only skip flags that CompatVersion::v1 knew.
bool is_message_skipped_in_v1(const Json& message, const std::string& field) {
  if (const Json& weight = field_of(message, "weight");
      !weight.is_null() && weight != 0 && weight != 1)
    throw error("{}.weight is {}, where 0 or 1 is expected", field, weight.dump());
  return field_of(message, "train") == false || field_of(message, "training") == false;
}

Json read_message(const Json& original, const std::string& field, CompatVersion compat) {
  if (!original.is_object()) throw unexpected(field, original, "an object");
  Json given = with_normalized_keys(original, field);
  const std::string role_key = given.contains("from") && !given.contains("role") ? "from" : "role";
  const std::string content_key =
      !given.contains("content") && (role_key == "from" || given.contains("value")) ? "value"
                                                                                    : "content";
  std::string role = read_role(field_of(given, role_key), field + "." + role_key);
  modernize_call(given, role, content_key, field, compat);
  if (role == "function_call") role = "assistant";

  Json message = given;
  for (const char* key : {"from", "value", "tool_calls", "function_call"}) message.erase(key);
  message["role"] = role;

  if (compat == CompatVersion::v1
          ? is_message_skipped_in_v1(given, field)
          : is_message_skipped(message, field_of(given, content_key), field)) {
    message["weight"] = 0;
  }

  std::string reasoning;
  for (const char* key : {"reasoning_content", "thinking", "reasoning"}) {
    const Json& value = field_of(given, key);
    if (!value.is_null() && reasoning.empty())
      reasoning = read_text(value, field + "." + key, compat);
    message.erase(key);
  }
  if (!trim(reasoning).empty()) message["reasoning_content"] = reasoning;
  Json calls = read_calls(field_of(given, "tool_calls"), field + ".tool_calls", compat);
  if (!calls.empty()) message["tool_calls"] = std::move(calls);

  const Json& content = field_of(given, content_key);
  const bool says_more = message.contains("tool_calls") || message.contains("reasoning_content");
  std::string text;
  if (role == "assistant" && content.is_array()) take_thinking_parts(given[content_key], message);
  if (is_result_role(role) && content.is_object()) {
    text = dump_json(content);
  } else if (!content.is_null() || !says_more) {
    text = read_text(content, field + "." + content_key, compat);
  }
  const bool needs_text =
      role == "assistant" ? !says_more : role == "user" && compat != CompatVersion::v1;
  if (needs_text && trim(text).empty()) throw error("{}.{} is empty", field, content_key);
  message["content"] = std::move(text);
  return message;
}

/// Some templates refuse a call or a result without an id of nine letters and digits.
void add_missing_ids(Json& messages) {
  std::deque<Json> unanswered;
  int count = 0;
  for (Json& message : messages) {
    if (message.contains("tool_calls")) {
      unanswered.clear();
      for (Json& call : message["tool_calls"]) {
        if (!call.contains("id")) call["id"] = fmt::format("call{:05}", ++count);
        unanswered.push_back(call["id"]);
      }
    } else if (is_result_role(message["role"]) && !unanswered.empty()) {
      if (field_of(message, "tool_call_id").is_null()) message["tool_call_id"] = unanswered.front();
      unanswered.pop_front();
    }
  }
}

}  // namespace

Json parse_data(std::string_view text, std::string_view what, CompatVersion compat) {
  return compat == CompatVersion::v1 ? parse_json(text, what) : parse_json_as_spelled(text, what);
}

Json unquoted(const Json& value, std::string_view field, CompatVersion compat) {
  if (!value.is_string()) return value;
  const auto& text = value.get_ref<const std::string&>();
  if (trim(text).empty()) return {};
  try {
    return parse_data(text, field, compat);
  } catch (const Error&) {
    throw error("{} is a string that does not hold valid JSON", field);
  }
}

std::string normalized_name(std::string_view name) {
  std::string plain(name);
  // These are a no-break space, a zero-width space, and a byte-order mark.
  for (const std::string_view invisible : {"\xC2\xA0", "\xE2\x80\x8B", "\xEF\xBB\xBF"}) {
    for (size_t at = 0; (at = plain.find(invisible, at)) != std::string::npos;)
      plain.replace(at, invisible.size(), invisible.size(), ' ');
  }
  return ascii_lower(trim(plain));
}

std::string shortened(std::string_view text) {
  const size_t end = utf8::floor_boundary(text, 40);
  if (end == text.size()) return std::string(text);
  return std::string(text.substr(0, end)) + "...";
}

const Json& field_of(const Json& object, const std::string& key) {
  static const Json kNull;
  const auto found = object.find(key);
  return found != object.end() ? *found : kNull;
}

std::string read_text(const Json& value, std::string_view field, CompatVersion compat) {
  if (value.is_string()) return value.get<std::string>();
  if (number_of(value) || value.is_boolean()) return dump_json(value);
  if (!value.is_array()) throw unexpected(field, value, "text");
  std::string text;
  for (size_t i = 0; i < value.size(); ++i) {
    const bool is_reasoning =
        field_of(value[i], "type") == "thinking" || field_of(value[i], "type") == "reasoning";
    const Json& part = is_reasoning ? field_of(value[i], "text") : text_of_part(value[i]);
    if (!part.is_string()) {
      kbit::text::require_text_part(value[i], fmt::format("{}[{}]", field, i));
      throw error("{}[{}] is not a part with text", field, i);
    }
    if (i > 0 && compat != CompatVersion::v1) text += '\n';
    text += part.get_ref<const std::string&>();
  }
  return text;
}

Json read_messages(const Json& list, std::string_view field, CompatVersion compat) {
  if (!list.is_array()) throw unexpected(field, list, "a list of messages");
  Json messages = Json::array();
  for (const Json& message : list) {
    messages.push_back(
        read_message(message, fmt::format("{}[{}]", field, messages.size()), compat));
  }
  add_missing_ids(messages);
  return messages;
}

Json read_tools(const Json& value, std::string_view field, CompatVersion compat) {
  Json tools = unquoted(value, field, compat);
  if (!tools.is_null() && !tools.is_array()) throw unexpected(field, tools, "a list");
  for (size_t i = 0; i < tools.size(); ++i) {
    if (!tools[i].is_object()) {
      throw unexpected(fmt::format("{}[{}]", field, i), tools[i], "an object");
    }
    // Clients send each function inside a tool.
    if (tools[i].contains("name") && !tools[i].contains("function"))
      tools[i] = Json{{"type", "function"}, {"function", tools[i]}};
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
