// The request type that Chat Completions, Responses and Anthropic's Messages are translated into.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "server/routes/generation_request.h"
#include "server/routes/response_format.h"

namespace kbit::server {

/// A tool as the model sees it. An API with other kinds of tools, such as namespaced or free-form
/// ones, presents each as a function, and translates the calls back in its reply.
struct ChatTool {
  std::string name;
  /// What the chat template gets as the tool's `function`: its `name`, and optionally its
  /// `description` and the JSON schema of its `parameters`.
  Json function;
  /// Whether the arguments are constrained to the schema even in a call that is not required.
  bool is_strict = false;
};

struct ToolChoice {
  enum class Mode { none, automatic, required };

  Mode mode = Mode::automatic;
  /// The names of the tools that may be called, if not all may. The model still sees them all.
  std::optional<std::vector<std::string>> allowed;
  bool allows_parallel_calls = true;
};

struct ChatRequest {
  /// Throws if there are too many tools, or the name is invalid or taken. `source` is the object
  /// with the member `name`, which errors point to.
  void add_tool(ChatTool tool, const Fields& source);
  /// Adds a tool to `tool_choice.allowed`. Throws if there is no such tool.
  void allow_tool(const std::string& name, const Fields& source);

  /// The messages, as `read_message` returns them. Earlier reasoning is an assistant message's
  /// `reasoning_content`.
  Json messages = Json::array();
  std::vector<ChatTool> tools;
  ToolChoice tool_choice;
  ResponseFormat response_format;
  /// These two become template variables. An effort implies `enable_thinking`, unless it is "none".
  std::optional<std::string> reasoning_effort;
  std::optional<bool> enable_thinking;
  /// The most tokens of reasoning, after which its closer is forced.
  std::optional<int> thinking_budget;
  /// Further template variables, which override those above.
  Json template_kwargs = Json::object();
  /// A list, or null.
  Json documents;
  bool add_generation_prompt = true;
  /// Whether the answer continues the last message, which is then a prefill.
  bool continue_final_message = false;
};

/// Sets the prompt, output format and grammar of `generation`. It reads no field of the body.
void prepare_chat(const RouteContext& context, ChatRequest chat, GenerationRequest& generation);

}  // namespace kbit::server
