// What Chat Completions and Responses share: from a conversation to a prompt and its grammar.
#pragma once

#include "server/routes/generation_request.h"

namespace kbit::server {

/// Chat Completions nests each tool inside a member `function`, and Responses does not.
enum class ToolShape { nested, flat };

struct Chat {
  /// The messages, as `read_message` returns them.
  Json messages = Json::array();
  ToolShape shape = ToolShape::nested;
  /// The JSON schema of the output, if it has one, and the field that gave it.
  const Json* schema = nullptr;
  std::string schema_field;
  std::optional<std::string> reasoning_effort;
};

/// Reads the messages of a Chat Completions request.
Chat read_chat(Fields& body, Reservation& memory);
/// Reads the conversation of a Responses request: `instructions`, `input`, `text` and `reasoning`.
Chat read_responses_input(Fields& body, Reservation& memory);
/// Reads the tools and the template variables, and sets the prompt, output format and grammar.
void prepare_chat(RouteContext& context, Chat chat, GenerationRequest& generation);

}  // namespace kbit::server
