// What Chat Completions and Responses share: from a conversation to a prompt and its grammar.
#pragma once

#include "server/routes/generation_request.h"

namespace kbit::server {

/// The two spell tools differently: Chat Completions puts each inside a member `function`.
enum class ToolShape { nested, flat };

struct Chat {
  /// As `read_message` gives them.
  Json messages = Json::array();
  ToolShape shape = ToolShape::nested;
  /// The schema of the answer, if it has one, and the field that gave it.
  const Json* schema = nullptr;
  std::string schema_field;
  std::optional<std::string> reasoning_effort;
};

/// Reads the messages of a Chat Completions request.
Chat read_chat(Fields& body, Reservation& memory);
/// Reads the tools and the template's variables, and sets the order's prompt, format and grammar.
void prepare_chat(RouteContext& context, Chat chat, GenerationRequest& generation);

}  // namespace kbit::server
