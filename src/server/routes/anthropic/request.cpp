// POST /v1/messages and /v1/messages/count_tokens, of Anthropic's Messages API.
#include <optional>
#include <string>
#include <utility>

#include "server/routes/anthropic/history.h"
#include "server/routes/anthropic/reply.h"
#include "server/routes/chat_request.h"

namespace kbit::server::anthropic {
namespace {

ChatTool read_tool(Fields& given) {
  if (given.text("type").value_or("custom") != "custom")
    throw given.invalid("type", "custom, since kbit has none of Anthropic's built-in tools,");
  ChatTool tool{.name = given.required_text("name"),
                .is_strict = given.flag("strict").value_or(false)};
  std::string description = given.text("description").value_or("");
  if (const Json* examples = given.list("input_examples");
      examples != nullptr && !examples->empty())
    description += "\nExamples of input: " + dump_json(*examples);
  const Json* schema = given.object("input_schema");
  if (schema == nullptr) throw given.invalid("input_schema", "a JSON schema");
  tool.function = {{"name", tool.name}, {"description", description}, {"parameters", *schema}};
  given.unsupported("allowed_callers", R"(["direct"])");
  given.accept({"cache_control", "eager_input_streaming"});
  return tool;
}

/// A tool with `defer_loading` stays out of the prompt until a message refers to it.
void add_tools(Fields& body, const History& history, ChatRequest& chat) {
  for (Fields& given : body.sections("tools")) {
    ChatTool tool = read_tool(given);
    const bool is_deferred = given.flag("defer_loading").value_or(false);
    given.finish();
    const auto change = history.tool_changes.find(tool.name);
    if (change != history.tool_changes.end() ? change->second : !is_deferred)
      chat.add_tool(std::move(tool), given);
  }
}

void choose_tools(Fields& body, ChatRequest& chat) {
  using enum ToolChoice::Mode;
  std::optional<Fields> given = body.section("tool_choice");
  if (!given) return;
  ToolChoice& choice = chat.tool_choice;
  choice.allows_parallel_calls = !given->flag("disable_parallel_tool_use").value_or(false);
  const std::string type = given->required_text("type");
  if (type == "tool") {
    chat.allow_tool(given->required_text("name"), *given);
    choice.allows_parallel_calls = false;
  } else if (type != "auto" && type != "any" && type != "none") {
    throw given->invalid("type", "auto, any, tool or none");
  }
  if (type != "auto") choice.mode = type == "none" ? none : required;
  given->finish();
}

/// Returns whether the response omits the text of its thinking.
bool read_thinking(Fields& body, ChatRequest& chat) {
  std::optional<Fields> thinking = body.section("thinking");
  if (!thinking) return false;
  const std::string type = thinking->required_text("type");
  if (type != "enabled" && type != "adaptive" && type != "disabled")
    throw thinking->invalid("type", "enabled, adaptive or disabled");
  chat.enable_thinking = type != "disabled";
  chat.thinking_budget = thinking->integer("budget_tokens", 0);
  const std::string display = thinking->text("display").value_or("summarized");
  if (display != "summarized" && display != "omitted")
    throw thinking->invalid("display", "summarized or omitted");
  thinking->finish();
  return display == "omitted";
}

/// Reads the `effort` of an `output_config` whose other fields have been read.
void read_effort(Fields& config, std::string& effort) {
  if (const std::optional<std::string> given = config.text("effort")) {
    effort = *given == "max" ? "xhigh" : *given;
    if (effort != "low" && effort != "medium" && effort != "high" && effort != "xhigh")
      throw config.invalid("effort", "low, medium, high, xhigh or max");
  }
  config.finish();
}

/// The only edit that is accepted is the one that removes nothing, which Claude Code sends.
void refuse_context_edits(Fields& body) {
  std::optional<Fields> management = body.section("context_management");
  if (!management) return;
  for (Fields& edit : management->sections("edits")) {
    const Json* keep = edit.any("keep");
    const bool keeps_all = keep != nullptr && (*keep == "all" || *keep == Json{{"type", "all"}});
    if (edit.required_text("type").starts_with("clear_thinking") && keeps_all) continue;
    throw ApiError(error("{} is not supported", edit.path_of("type"))
                       .cure("leave context_management out, and shorten the messages yourself"),
                   edit.path_of("type"));
  }
  management->finish();
}

/// Templates call their highest effort either "high" or "xhigh", and may refuse the other name.
void prepare_with_effort(const RouteContext& context, ChatRequest chat, const std::string& effort,
                         GenerationRequest& generation) {
  // As a plain variable, the effort does not switch thinking on.
  if (!effort.empty()) chat.template_kwargs["reasoning_effort"] = effort;
  if (effort == "high" || effort == "xhigh") {
    const GenerationRequest unprepared = generation;
    try {
      return prepare_chat(context, chat, generation);
    } catch (const OutOfRequestMemory&) {
      throw;
    } catch (const Error&) {
      // If the effort was not the cause, the second attempt reports the same error.
      generation = unprepared;
      chat.template_kwargs["reasoning_effort"] = effort == "high" ? "xhigh" : "high";
    }
  }
  prepare_chat(context, std::move(chat), generation);
}

/// Reads the fields that both routes have, and sets the prompt. Returns as `read_thinking` does.
bool read_prompt(RouteContext& context, GenerationRequest& generation) {
  Fields& body = context.body;
  generation.prompt_field = "messages";
  History history = read_history(body);
  ChatRequest chat{.messages = std::move(history.messages),
                   .add_generation_prompt = !history.ends_with_prefill,
                   .continue_final_message = history.ends_with_prefill};
  add_tools(body, history, chat);
  choose_tools(body, chat);
  const bool omits_thinking = read_thinking(body, chat);
  if (const Json* kwargs = body.object("chat_template_kwargs")) chat.template_kwargs = *kwargs;

  // `output_format` is the older name of `output_config.format`.
  chat.response_format = read_response_format(body, "output_format", nullptr);
  std::string effort;
  if (std::optional<Fields> config = body.section("output_config")) {
    if (config->any("format") != nullptr)
      chat.response_format = read_response_format(*config, "format", nullptr);
    config->unsupported("task_budget", "null", "use max_tokens");
    read_effort(*config, effort);
  }
  if (history.output_config) read_effort(*history.output_config, effort);

  refuse_context_edits(body);
  for (const char* key : {"mcp_servers", "container", "compaction", "thread", "resumption"})
    body.unsupported(key);
  body.accept({"cache_control", "speed", "inference_geo", "diagnostics", "billing_policy",
               "fallbacks", "fallback_credit_token", "server_timeout_minutes"});
  prepare_with_effort(context, std::move(chat), effort, generation);
  return omits_thinking;
}

}  // namespace

void messages_route(RouteContext& context) {
  GenerationRequest generation = request_for_model(context);
  read_settings(context.body, generation, context.body.integer("max_tokens", 0), "stop_sequences");
  const bool omits_thinking = read_prompt(context, generation);
  const std::int64_t longest = context.service.info().context - 1;
  if (std::ssize(generation.prompts[0]) > longest) {
    // Clients match on Anthropic's wording of this error, and then shorten the conversation.
    throw error("prompt is too long: {} tokens > {} maximum", generation.prompts[0].size(), longest)
        .cure("shorten it");
  }
  start_reply(context, std::move(generation), omits_thinking);
}

void count_tokens_route(RouteContext& context) {
  GenerationRequest generation = request_for_model(context);
  read_prompt(context, generation);
  context.body.accept({"metadata"});
  context.body.finish();
  context.exchange->respond(json_response({{"input_tokens", generation.prompts[0].size()}}));
}

}  // namespace kbit::server::anthropic
