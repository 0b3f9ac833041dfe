// Reads the fields of a ChatRequest that OpenAI's two chat APIs have in common.
#pragma once

#include <functional>

#include "server/routes/chat_request.h"

namespace kbit::server {

/// Reads a function's `name`, `description`, `parameters` and `strict`.
ChatTool read_function(Fields& function);
/// Reads `tool_choice` and `parallel_tool_calls`, once the tools have been added. `allow` gets each
/// tool that the choice names, in the API's own form, and passes it on to `chat.allow_tool`.
void read_tool_choice(Fields& body, ChatRequest& chat, const std::function<void(Fields&)>& allow);
/// Reads vLLM's fields for the chat template, such as `chat_template_kwargs`.
void read_template_fields(Fields& body, ChatRequest& chat);

/// Reads the messages, tools and template fields of a request in the form of Chat Completions.
ChatRequest read_chat(Fields& body, Reservation& memory);

}  // namespace kbit::server
