#include "server/routes/openai_chat.h"

#include <utility>

#include "server/routes/messages.h"

namespace kbit::server {
namespace {

Fields function_in(Fields& tool) {
  if (tool.required_text("type") != "function") throw tool.invalid("type", "function");
  std::optional<Fields> function = tool.section("function");
  if (!function) throw tool.invalid("function", "an object");
  return *function;
}

}  // namespace

ChatTool read_function(Fields& function) {
  ChatTool tool{.name = function.required_text("name"),
                .is_strict = function.flag("strict").value_or(false)};
  function.object("parameters");
  for (const auto& [key, value] : function.json().get_ref<const Json::object_t&>()) {
    if (key != "type" && !value.is_null()) tool.function[key] = value;
  }
  return tool;
}

void read_tool_choice(Fields& body, ChatRequest& chat, const std::function<void(Fields&)>& allow) {
  using enum ToolChoice::Mode;
  ToolChoice& choice = chat.tool_choice;
  choice.allows_parallel_calls = body.flag("parallel_tool_calls").value_or(true);
  const Json* given = body.any("tool_choice");
  if (given == nullptr || *given == "auto") return;
  choice.mode = *given == "none" ? none : required;
  if (*given == "none" || *given == "required") return;
  if (!given->is_object()) throw body.invalid("tool_choice", "none, auto, required or a tool");
  Fields fields(*given, body.path_of("tool_choice"));
  if (fields.text("type") != "allowed_tools") {
    choice.allows_parallel_calls = false;
    return allow(fields);
  }
  Fields allowed = fields.section("allowed_tools").value_or(fields);
  const std::string mode = allowed.required_text("mode");
  if (mode != "auto" && mode != "required") throw allowed.invalid("mode", "auto or required");
  if (mode == "auto") choice.mode = automatic;
  choice.allowed.emplace();
  for (Fields& tool : allowed.sections("tools")) allow(tool);
}

void read_template_fields(Fields& body, ChatRequest& chat) {
  if (const Json* documents = body.list("documents")) chat.documents = *documents;
  if (const Json* kwargs = body.object("chat_template_kwargs")) chat.template_kwargs = *kwargs;
  chat.continue_final_message = body.flag("continue_final_message").value_or(false);
  chat.add_generation_prompt =
      body.flag("add_generation_prompt").value_or(!chat.continue_final_message);
  body.unsupported("chat_template", "null", "start the server with --chat-template");
  body.unsupported("add_special_tokens", "false");
}

ChatRequest read_chat(Fields& body, Reservation& memory) {
  ChatRequest chat;
  for (Fields& message : body.sections("messages"))
    chat.messages.push_back(read_message(message, memory));
  if (chat.messages.empty()) throw body.invalid("messages", "a list of at least one message");
  for (Fields& tool : body.sections("tools")) {
    Fields function = function_in(tool);
    chat.add_tool(read_function(function), function);
  }
  read_tool_choice(body, chat, [&](Fields& choice) {
    Fields function = function_in(choice);
    chat.allow_tool(function.required_text("name"), function);
  });
  chat.reasoning_effort = body.text("reasoning_effort");
  read_template_fields(body, chat);
  return chat;
}

}  // namespace kbit::server
