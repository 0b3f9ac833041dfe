// Keeps a chat template from dropping a message or misplacing a tool's result.
#pragma once

#include "base/json.h"
#include "text/chat/chat_format.h"
#include "text/output/output_syntax.h"

namespace kbit::text {

/// Rewrites `messages`, each of which has a role, before `syntax` adapts them to `format`:
/// - The results of parallel calls are sorted by their calls.
/// - A system message that the format has no place for joins the first one if it follows that
///   directly, and otherwise becomes text of the user's.
/// Throws an Error that names any other message that the format would drop.
void place_messages(Json& messages, const ChatFormat& format, const OutputSyntax& syntax,
                    bool has_tools);

}  // namespace kbit::text
