// Makes a chat template accept a history that this or another server wrote.
#pragma once

#include "base/json.h"
#include "text/chat/chat_format.h"
#include "text/output/output_syntax.h"

namespace kbit::text {

/// Whether a request lists tools, or holds a call or its result.
bool uses_tools(const Json& request);

/// Rewrites `request` for generating an answer. It is an object that `chat_variables` accepts.
/// Besides what `place_messages` and `OutputSyntax::adapt` do, this gives every call an id and an
/// object of arguments. Only where the format would refuse the request or lose a part of it
/// otherwise, it also:
/// - splits parallel calls into a message each,
/// - makes the user's and the assistant's turns alternate, and fills an empty answer,
/// - moves the system message into one of the user's, as `keep_system_text` does,
/// - completes tools that lack a description or parameters, and writes a list of types as `anyOf`.
void prepare_conversation(Json& request, const ChatFormat& format, const OutputSyntax& syntax);

}  // namespace kbit::text
