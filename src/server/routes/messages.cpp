#include "server/routes/messages.h"

#include <fmt/format.h>

#include "base/strings.h"
#include "text/chat/content_parts.h"

namespace kbit::server {

std::optional<std::string> read_content(Fields& message, const char* key) {
  const Json* content = message.any(key);
  if (content == nullptr) return {};
  if (content->is_string()) return content->get<std::string>();
  if (!content->is_array()) throw message.invalid(key, "a string or a list of parts");
  std::vector<std::string> texts;
  for (Fields& part : message.sections(key)) {
    const std::string type = part.required_text("type");
    if (type != "text" && type != "input_text" && type != "output_text" && type != "refusal" &&
        type != "reasoning_text") {
      try {
        text::require_text_part(part.json(),
                                fmt::format("{}[{}]", message.path_of(key), texts.size()));
      } catch (const Error& failure) {
        throw ApiError(failure, part.path_of("type"));
      }
      throw part.invalid("type", "text, which is all that the model reads,");
    }
    texts.push_back(part.required_text(type == "refusal" ? "refusal" : "text"));
  }
  return fmt::format("{}", fmt::join(texts, "\n"));
}

Json read_call(Fields& function, const std::optional<std::string>& id, Reservation& memory) {
  const Json* given = function.any("arguments");
  Json arguments = given != nullptr ? *given : Json::object();
  if (arguments.is_string()) {
    const std::string text = arguments.get<std::string>();
    try {
      arguments = trim(text).empty() ? Json::object() : parse_body(text, memory);
    } catch (const OutOfRequestMemory&) {
      throw;
    } catch (const Error&) {
      // Reported below.
    }
  }
  if (!arguments.is_object()) throw function.invalid("arguments", "the text of a JSON object");
  Json call;
  if (id) call["id"] = *id;
  call["type"] = "function";
  call["function"]["name"] = function.required_text("name");
  call["function"]["arguments"] = std::move(arguments);
  return call;
}

Json read_message(Fields& message, Reservation& memory) {
  std::string role = message.required_text("role");
  if (role == "developer") role = "system";
  if (role != "system" && role != "user" && role != "assistant" && role != "tool")
    throw message.invalid("role", "system, developer, user, assistant or tool");
  const std::optional<std::string> content = read_content(message, "content");
  if (!content && role != "assistant") throw message.invalid("content", "a string");
  message.unsupported("function_call", "null", "use tool_calls");
  message.unsupported("audio");

  // Other members are passed on to the chat template.
  Json read = message.json();
  read["role"] = role;
  read["content"] = content.value_or("");
  read.erase("tool_calls");
  for (Fields& call : message.sections("tool_calls")) {
    std::optional<Fields> function = call.section("function");
    if (!function) throw call.invalid("function", "an object");
    read["tool_calls"].push_back(read_call(*function, call.text("id"), memory));
  }
  return read;
}

}  // namespace kbit::server
