#include "text/chat/chat_request.h"

#include <algorithm>
#include <array>
#include <optional>
#include <string>
#include <string_view>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/strings.h"
#include "text/chat/content_parts.h"

namespace kbit::text {
namespace {

constexpr std::string_view kMessageExample = R"({"role": "user", "content": "Hello"})";

const std::array<std::string, 6>& request_keys() {
  static const std::array<std::string, 6> kKeys{"messages",
                                                "tools",
                                                "documents",
                                                "add_generation_prompt",
                                                "continue_final_message",
                                                "chat_template_kwargs"};
  return kKeys;
}

/// Returns the member `key`, or null if `object` has none.
const Json& member_of(const Json& object, const char* key) {
  static const Json kNull;
  const auto found = object.find(key);
  return found != object.end() ? *found : kNull;
}

CurableError wrong_type(std::string_view what, const Json& value, std::string_view expected) {
  if (value.is_null()) return error("{} is missing or null, where {} is expected", what, expected);
  return error("{} is a JSON {}, where {} is expected", what, value.type_name(), expected);
}

bool flag_of(const Json& request, const char* key, bool fallback) {
  const Json& flag = member_of(request, key);
  if (!flag.is_null() && !flag.is_boolean()) throw wrong_type(key, flag, "true or false");
  return flag.is_null() ? fallback : flag.get<bool>();
}

void check_request_keys(const Json& request) {
  for (const auto& [key, value] : request.items()) {
    if (std::ranges::find(request_keys(), key) != request_keys().end()) continue;
    const CurableError unknown = error("the conversation has the unknown key '{}'", key);
    if (const std::optional<std::string> meant = nearest(key, request_keys())) {
      throw unknown.cure("did you mean '{}'?", *meant);
    }
    throw unknown.cure("use only {}; the last takes variables for the template",
                       fmt::join(request_keys(), ", "));
  }
}

/// `list` may be null.
void check_objects(const Json& list, std::string_view name) {
  if (!list.is_null() && !list.is_array()) throw wrong_type(name, list, "a list");
  for (size_t i = 0; i < list.size(); ++i) {
    if (!list[i].is_object())
      throw wrong_type(fmt::format("{}[{}]", name, i), list[i], "an object");
  }
}

Json prepare_message(const Json& given, const std::string& name) {
  const Json& role = member_of(given, "role");
  const Json& content = member_of(given, "content");
  if (!role.is_string()) {
    throw wrong_type(name + ".role", role, "a string").cure("write it like {}", kMessageExample);
  }
  // An answer may consist of tool calls or reasoning alone.
  if (!content.is_string() && !content.is_array() && !(content.is_null() && role == "assistant")) {
    throw wrong_type(name + ".content", content, "a string or a list of parts")
        .cure("write it like {}", kMessageExample);
  }
  require_no_media_members(given, name + ".");
  for (size_t i = 0; content.is_array() && i < content.size(); ++i)
    require_text_part(content[i], fmt::format("{}.content[{}]", name, i));
  check_objects(member_of(given, "tool_calls"), name + ".tool_calls");

  // Templates cope with an absent member, but would print a null one as "None".
  Json message = Json::object();
  for (const auto& [key, value] : given.items()) {
    if (!value.is_null()) message[key] = value;
  }
  // Templates and clients differ in what they call reasoning.
  for (const char* key : {"reasoning_content", "thinking", "reasoning"}) {
    const Json& reasoning = member_of(given, key);
    if (reasoning.is_null()) continue;
    if (!message.contains("thinking")) message["thinking"] = reasoning;
    message["reasoning_content"] = reasoning;
    break;
  }
  return message;
}

Json prepare_messages(const Json& given) {
  if (given.empty()) {
    throw error("the conversation has no messages").cure("add one like {}", kMessageExample);
  }
  check_objects(given, "messages");
  Json messages = Json::array();
  for (const Json& message : given) {
    messages.push_back(prepare_message(message, fmt::format("messages[{}]", messages.size())));
  }
  return messages;
}

}  // namespace

void check_template_kwargs(const Json& kwargs) {
  if (!kwargs.is_object()) {
    throw wrong_type("chat_template_kwargs", kwargs, "an object")
        .cure("write it like {}", R"({"enable_thinking": false})");
  }
  for (const std::string& key : request_keys()) {
    if (kwargs.contains(key)) {
      throw error("chat_template_kwargs sets '{}'", key)
          .cure("give that in the conversation itself");
    }
  }
}

Json chat_variables(const Json& request) {
  if (request.is_object()) {
    check_request_keys(request);
  } else if (!request.is_array()) {
    throw wrong_type("the conversation", request, "an object or a list of messages");
  }

  Json variables = Json::object();
  if (const Json& kwargs = member_of(request, "chat_template_kwargs"); !kwargs.is_null()) {
    check_template_kwargs(kwargs);
    variables = kwargs;
  }
  variables["messages"] =
      prepare_messages(request.is_array() ? request : member_of(request, "messages"));
  for (const char* key : {"tools", "documents"}) {
    check_objects(member_of(request, key), key);
    variables[key] = member_of(request, key);
  }
  const bool continues = flag_of(request, "continue_final_message", false);
  variables["add_generation_prompt"] = flag_of(request, "add_generation_prompt", !continues);
  if (continues && variables["add_generation_prompt"] == true) {
    throw error("continue_final_message and add_generation_prompt are both true")
        .cure("set one of them to false");
  }
  return variables;
}

}  // namespace kbit::text
