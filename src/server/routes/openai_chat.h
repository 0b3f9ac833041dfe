// Reads the fields of a ChatRequest that OpenAI's two chat APIs have in common.
#pragma once

#include "server/routes/chat_request.h"

namespace kbit::server {

/// Chat Completions nests each tool inside a member `function`, and Responses does not.
enum class ToolShape { nested, flat };

/// Reads a function's `name`, `description`, `parameters` and `strict`.
ChatTool read_function(Fields& function);
/// Reads `tools`, all of which must be functions.
void read_tools(Fields& body, ToolShape shape, ChatRequest& chat);
/// Reads `tool_choice` and `parallel_tool_calls`, once the tools have been added.
void read_tool_choice(Fields& body, ToolShape shape, ChatRequest& chat);
/// Reads vLLM's fields for the chat template, such as `chat_template_kwargs`.
void read_template_fields(Fields& body, ChatRequest& chat);

/// Reads the messages, tools and template fields of a request in the form of Chat Completions.
ChatRequest read_chat(Fields& body, Reservation& memory);
/// Reads the conversation of a Responses request: `instructions`, `input`, `text` and `reasoning`.
ChatRequest read_responses_input(Fields& body, Reservation& memory);

}  // namespace kbit::server
