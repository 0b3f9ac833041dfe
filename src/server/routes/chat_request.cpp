#include "server/routes/chat_request.h"

#include <algorithm>

#include "base/json_numbers.h"
#include "runtime/callable_tools.h"
#include "server/routes/messages.h"
#include "text/output/call_pattern.h"
#include "text/output/message_placement.h"

namespace kbit::server {
namespace {

struct ToolUse {
  /// The tools as the chat template gets them.
  Json listed = Json::array();
  /// The tools that `tool_choice` allows.
  std::vector<CallableTool> callable;
  bool is_required = false;
  bool is_named = false;
};

Fields function_in(Fields& tool, ToolShape shape) {
  if (tool.required_text("type") != "function") throw tool.invalid("type", "function");
  if (shape == ToolShape::flat) return tool;
  std::optional<Fields> function = tool.section("function");
  if (!function) throw tool.invalid("function", "an object");
  return *function;
}

ToolUse read_tools(Fields& body, ToolShape shape) {
  constexpr size_t kMaxTools = 512;
  constexpr size_t kMaxNameBytes = 128;
  ToolUse use;
  for (Fields& given : body.sections("tools")) {
    if (use.callable.size() == kMaxTools) throw body.invalid("tools", "a list of up to 512");
    Fields function = function_in(given, shape);
    const std::string name = function.required_text("name");
    if (name.empty() || name.size() > kMaxNameBytes ||
        !std::ranges::all_of(name, text::is_tool_name_character))
      throw function.invalid("name", "a name of up to 128 letters, digits, _ and -");
    if (std::ranges::count(use.callable, name, &CallableTool::name) > 0)
      throw function.invalid("name", "a name that no other tool has");
    use.callable.push_back(
        {name, function.object("parameters"), function.flag("strict").value_or(false)});

    Json listed;
    listed["type"] = "function";
    for (const auto& [key, value] : function.json().get_ref<const Json::object_t&>()) {
      if (key != "type" && !value.is_null()) listed["function"][key] = value;
    }
    use.listed.push_back(std::move(listed));
  }
  return use;
}

/// Leaves only the `chosen` tools callable.
void narrow_to(std::vector<Fields> chosen, ToolShape shape, ToolUse& use) {
  std::vector<std::string> names;
  for (Fields& choice : chosen) {
    Fields function = function_in(choice, shape);
    names.push_back(function.required_text("name"));
    if (std::ranges::count(use.callable, names.back(), &CallableTool::name) == 0)
      throw function.invalid("name", "the name of one of the tools");
  }
  std::erase_if(use.callable, [&](const CallableTool& tool) {
    return std::ranges::count(names, tool.name) == 0;
  });
}

void read_tool_choice(Fields& body, ToolShape shape, ToolUse& use) {
  const Json* choice = body.any("tool_choice");
  if (choice == nullptr || *choice == "auto") return;
  if (*choice == "none") {
    use = {};
    return;
  }
  use.is_required = true;
  if (choice->is_object()) {
    Fields fields = *body.section("tool_choice");
    if (fields.text("type") != "allowed_tools") {
      use.is_named = true;
      return narrow_to({fields}, shape, use);
    }
    Fields allowed = fields.section("allowed_tools").value_or(fields);
    const std::string mode = allowed.required_text("mode");
    if (mode != "auto" && mode != "required") throw allowed.invalid("mode", "auto or required");
    use.is_required = mode == "required";
    narrow_to(allowed.sections("tools"), shape, use);
  } else if (*choice != "required") {
    throw body.invalid("tool_choice", "none, auto, required or a tool");
  }
  if (use.is_required && use.callable.empty())
    throw ApiError(error("tool_choice demands a call, but there are no tools"), "tool_choice");
}

Json conversation_of(Fields& body, Chat chat, const Json& tools, const ServedModel& model) {
  Json conversation;
  conversation["messages"] = std::move(chat.messages);
  if (!tools.empty()) conversation["tools"] = tools;
  if (const Json* documents = body.list("documents")) conversation["documents"] = *documents;
  conversation["add_generation_prompt"] = body.flag("add_generation_prompt").value_or(true);
  Json& variables = conversation["chat_template_kwargs"] = Json::object();
  if (chat.reasoning_effort) {
    variables["reasoning_effort"] = *chat.reasoning_effort;
    variables["enable_thinking"] = *chat.reasoning_effort != "none";
  }
  if (chat.schema != nullptr && model.shows_response_format) {
    variables["response_format"] = {{"type", "json_schema"},
                                    {"json_schema", {{"schema", *chat.schema}}}};
  }
  if (const Json* given = body.object("chat_template_kwargs")) variables.update(*given);
  body.unsupported("chat_template", "null", "start the server with --chat-template");
  body.unsupported("continue_final_message", "false", "use /v1/completions");
  body.unsupported("add_special_tokens", "false");
  model.syntax.adapt(conversation);
  return conversation;
}

/// Renders the prompt. If the template refuses only the reasoning effort, the error says so.
RenderedChat render_prompt(const text::ChatFormat& format, Json conversation, Reservation& memory) {
  try {
    return format.render(conversation, memory);
  } catch (const OutOfRequestMemory&) {
    throw;
  } catch (const Error& failure) {
    Json& variables = conversation["chat_template_kwargs"];
    if (!variables.contains("reasoning_effort")) throw;
    const std::string effort = dump_json(variables["reasoning_effort"]);
    variables.erase("reasoning_effort");
    format.render(conversation, memory);
    throw ApiError(
        error("the model does not take the reasoning effort {}: {}", effort, failure.cause())
            .cure("choose another, or leave it out"),
        "reasoning_effort");
  }
}

}  // namespace

Chat read_chat(Fields& body, Reservation& memory) {
  Chat chat;
  for (Fields& message : body.sections("messages"))
    chat.messages.push_back(read_message(message, memory));
  if (chat.messages.empty()) throw body.invalid("messages", "a list of at least one message");
  return chat;
}

void prepare_chat(RouteContext& context, Chat chat, GenerationRequest& generation) {
  Fields& body = context.body;
  const ServedModel& model = *generation.model;
  if (!model.chat) {
    throw ApiError(error("{} has no chat template", generation.model_name)
                       .cure("use /v1/completions, or start the server with --chat-template"),
                   "model");
  }
  ToolUse use = read_tools(body, chat.shape);
  // A call that the model writes although none is allowed stays in the content, with its markers.
  if (!use.listed.empty() && chat.schema == nullptr) generation.format.syntax = model.syntax.tools;
  read_tool_choice(body, chat.shape, use);
  if (!use.callable.empty() && model.syntax.tools == nullptr) {
    throw ApiError(error("kbit does not know how {} writes tool calls", generation.model_name)
                       .cure("start the server with --tool-call-parser or --chat-template"),
                   "tools");
  }
  if (!use.callable.empty() && !use.is_required && !context.options.enable_auto_tool_choice) {
    throw ApiError(error("the server was started with --no-enable-auto-tool-choice")
                       .cure("set tool_choice to none, required or a tool"),
                   "tool_choice");
  }

  grammar::AnswerRules rules{
      .must_call = use.is_required,
      .may_call_several = body.flag("parallel_tool_calls").value_or(true) && !use.is_named,
      .content = chat.schema};
  for (const CallableTool& tool : use.callable)
    rules.arguments.push_back(tool.is_strict || use.is_required ? tool.parameters : nullptr);
  if (!use.callable.empty()) expect_calls(use.callable, *model.syntax.tools, generation.format);
  const std::string field =
      chat.schema != nullptr && !use.is_required ? chat.schema_field : "tools";

  const bool has_tools =
      !use.listed.empty() || std::ranges::any_of(chat.messages, [](const Json& m) {
        return m.contains("tool_calls") || m["role"] == "tool";
      });
  const text::ChatFormat& format = has_tools ? *model.tool_chat : *model.chat;
  text::place_messages(chat.messages, format, model.syntax, !use.listed.empty());
  RenderedChat prompt = render_prompt(
      format, conversation_of(body, std::move(chat), use.listed, model), *context.memory);
  if (model.syntax.reasoning != nullptr)
    generation.format.expect_reasoning(*model.syntax.reasoning, prompt, generation.tokenizer());
  generation.prompts.push_back(std::move(prompt.ids));
  set_grammar(generation, std::move(rules), field, *context.memory);
}

}  // namespace kbit::server
