#include "server/routes/chat_request.h"

#include <algorithm>
#include <memory>

#include "base/json_numbers.h"
#include "runtime/callable_tools.h"
#include "text/chat/prefill.h"
#include "text/output/call_pattern.h"
#include "text/output/history_repair.h"

namespace kbit::server {
namespace {

/// The tools that `tool_choice` allows. They point into `chat`.
std::vector<CallableTool> callable_tools(const ChatRequest& chat) {
  const ToolChoice& choice = chat.tool_choice;
  std::vector<CallableTool> callable;
  if (choice.mode == ToolChoice::Mode::none) return callable;
  for (const ChatTool& tool : chat.tools) {
    if (choice.allowed && std::ranges::count(*choice.allowed, tool.name) == 0) continue;
    const auto parameters = tool.function.find("parameters");
    callable.push_back(
        {tool.name, parameters != tool.function.end() ? &*parameters : nullptr, tool.is_strict});
  }
  if (choice.mode == ToolChoice::Mode::required && callable.empty())
    throw ApiError(error("tool_choice demands a call, but there are no tools"), "tool_choice");
  return callable;
}

/// Makes `generation` parse the calls that `chat` allows, and returns the rules of its answer.
grammar::AnswerRules expect_answer(const ChatRequest& chat, const ServeOptions& options,
                                   GenerationRequest& generation) {
  const text::ToolSyntax* syntax = generation.model->syntax.tools;
  // A call that the model writes although none is allowed stays in the content, with its markers.
  if (!chat.tools.empty() && !chat.response_format.is_constrained())
    generation.format.syntax = syntax;
  grammar::AnswerRules rules{.must_call = chat.tool_choice.mode == ToolChoice::Mode::required,
                             .may_call_several = chat.tool_choice.allows_parallel_calls,
                             .content = chat.response_format.constraint};
  const std::vector<CallableTool> callable = callable_tools(chat);
  if (callable.empty()) return rules;
  if (syntax == nullptr) {
    throw ApiError(error("kbit does not know how {} writes tool calls", generation.model_name)
                       .cure("start the server with --tool-call-parser or --chat-template"),
                   "tools");
  }
  if (!rules.must_call && !options.enable_auto_tool_choice) {
    throw ApiError(error("the server was started with --no-enable-auto-tool-choice")
                       .cure("set tool_choice to none, required or a tool"),
                   "tool_choice");
  }
  for (const CallableTool& tool : callable)
    rules.arguments.push_back(tool.is_strict || rules.must_call ? tool.parameters : nullptr);
  expect_calls(callable, *syntax, generation.format);
  return rules;
}

/// Moves the messages out of `chat`, into the form that ChatFormat renders.
Json take_conversation(ChatRequest& chat, bool lists_tools, const ServedModel& model) {
  Json conversation;
  conversation["messages"] = std::move(chat.messages);
  for (size_t i = 0; lists_tools && i < chat.tools.size(); ++i)
    conversation["tools"].push_back({{"type", "function"}, {"function", chat.tools[i].function}});
  if (!chat.documents.is_null()) conversation["documents"] = std::move(chat.documents);
  conversation["add_generation_prompt"] = chat.add_generation_prompt;
  if (chat.continue_final_message) conversation["continue_final_message"] = true;
  Json& variables = conversation["chat_template_kwargs"] = Json::object();
  if (chat.reasoning_effort) {
    variables["reasoning_effort"] = *chat.reasoning_effort;
    variables["enable_thinking"] = *chat.reasoning_effort != "none";
  }
  if (chat.enable_thinking) variables["enable_thinking"] = *chat.enable_thinking;
  const Json* schema = chat.response_format.constraint.schema();
  if (schema != nullptr && model.shows_response_format) {
    variables["response_format"] = {{"type", "json_schema"},
                                    {"json_schema", {{"schema", *schema}}}};
  }
  variables.update(chat.template_kwargs);
  try {
    model.syntax.check_effort(conversation, *model.chat);
  } catch (const Error& failure) {
    throw ApiError(failure, "reasoning_effort");
  }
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

void ChatRequest::add_tool(ChatTool tool, const Fields& source) {
  constexpr size_t kMaxTools = 512;
  constexpr size_t kMaxNameBytes = 128;
  if (tools.size() == kMaxTools)
    throw ApiError(error("there are too many tools").cure("send up to {}", kMaxTools), "tools");
  if (tool.name.empty() || tool.name.size() > kMaxNameBytes ||
      !std::ranges::all_of(tool.name, text::is_tool_name_character))
    throw source.invalid("name", "a name of up to 128 letters, digits, _ and -");
  if (std::ranges::count(tools, tool.name, &ChatTool::name) > 0)
    throw source.invalid("name", "a name that no other tool has");
  tools.push_back(std::move(tool));
}

void ChatRequest::allow_tool(const std::string& name, const Fields& source) {
  if (std::ranges::count(tools, name, &ChatTool::name) == 0)
    throw source.invalid("name", "the name of one of the tools");
  (tool_choice.allowed ? *tool_choice.allowed : tool_choice.allowed.emplace()).push_back(name);
}

void prepare_chat(const RouteContext& context, ChatRequest chat, GenerationRequest& generation) {
  const ServedModel& model = *generation.model;
  if (!model.chat) {
    throw ApiError(error("{} has no chat template", generation.model_name)
                       .cure("use /v1/completions, or start the server with --chat-template"),
                   "model");
  }
  grammar::AnswerRules rules = expect_answer(chat, context.options, generation);
  const std::string field = chat.response_format.is_constrained() && !rules.must_call
                                ? chat.response_format.field
                                : "tools";

  const bool lists_tools = !chat.tools.empty() && chat.tool_choice.mode != ToolChoice::Mode::none;
  if (chat.continue_final_message && (rules.must_call || chat.response_format.is_constrained()))
    throw ApiError(text::constrained_prefill_error(), generation.prompt_field);
  Json conversation = take_conversation(chat, lists_tools, model);
  const text::ChatFormat& format = text::uses_tools(conversation) ? *model.tool_chat : *model.chat;
  text::prepare_conversation(conversation, format, model.syntax);
  const std::optional<std::string> prefill = text::find_prefill(conversation);
  RenderedChat prompt = render_prompt(format, std::move(conversation), *context.memory);
  if (model.syntax.reasoning != nullptr)
    generation.format.expect_reasoning(*model.syntax.reasoning, prompt, generation.tokenizer());
  if (prefill) generation.format.expect_continuation(*prefill);
  generation.prompts.push_back(std::move(prompt.ids));
  set_grammar(generation, std::move(rules), field, *context.memory);
  if (chat.thinking_budget && generation.format.reasoning != text::Reasoning::none) {
    generation.settings.thinking_budget = std::make_shared<const ThinkingBudget>(
        *chat.thinking_budget, generation.format, generation.tokenizer());
  }
}

}  // namespace kbit::server
