#include "server/routes/messages.h"

#include <fmt/format.h>

#include "base/strings.h"
#include "text/chat/content_parts.h"
#include "text/output/history.h"

namespace kbit::server {
namespace {

/// Parses the text of arguments within the request's memory. Whatever is then no object is left to
/// `text::prepare_conversation`, except for text, which that would parse again.
Json read_arguments(Fields& function, Reservation& memory) {
  const Json* given = function.any("arguments");
  if (given == nullptr) return Json::object();
  if (!given->is_string()) return *given;
  const auto& written = given->get_ref<const std::string&>();
  if (trim(written).empty()) return Json::object();
  try {
    if (Json parsed = parse_body(written, memory); parsed.is_object()) return parsed;
  } catch (const OutOfRequestMemory&) {
    throw;
  } catch (const Error&) {
    // The token limit may have cut the call short.
  }
  return text::invalid_arguments(written);
}

Json make_call(const std::optional<std::string>& id, const std::string& name, Json arguments) {
  Json call;
  if (id) call["id"] = *id;
  call["type"] = "function";
  call["function"]["name"] = name;
  call["function"]["arguments"] = std::move(arguments);
  return call;
}

}  // namespace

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
  return make_call(id, function.required_text("name"), read_arguments(function, memory));
}

Json read_message(Fields& message, Reservation& memory) {
  std::string role = message.required_text("role");
  if (role == "developer") role = "system";
  if (role == "function") role = "tool";
  if (role != "system" && role != "user" && role != "assistant" && role != "tool")
    throw message.invalid("role", "system, developer, user, assistant or tool");
  const std::optional<std::string> content = read_content(message, "content");
  if (!content && role != "assistant" && role != "tool")
    throw message.invalid("content", "a string");
  message.unsupported("audio");

  // Other members are passed on to the chat template.
  Json read = message.json();
  read["role"] = role;
  read["content"] = content.value_or("");
  read.erase("tool_calls");
  read.erase("function_call");
  for (Fields& call : message.sections("tool_calls")) {
    if (std::optional<Fields> function = call.section("function")) {
      read["tool_calls"].push_back(read_call(*function, call.text("id"), memory));
    } else if (std::optional<Fields> custom = call.section("custom")) {
      read["tool_calls"].push_back(make_call(call.text("id"), custom->required_text("name"),
                                             {{"input", custom->required_text("input")}}));
    } else {
      throw call.invalid("function", "an object");
    }
  }
  if (std::optional<Fields> function = message.section("function_call"))
    read["tool_calls"].push_back(read_call(*function, {}, memory));
  return read;
}

}  // namespace kbit::server
