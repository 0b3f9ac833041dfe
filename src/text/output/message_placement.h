// Keeps a chat template from dropping a message or misplacing a tool's result.
#pragma once

#include "base/json.h"
#include "text/chat/chat_format.h"
#include "text/output/output_syntax.h"
#include "text/output/role_probe.h"

namespace kbit::text {

/// Rewrites `messages`, each of which has a role, before `syntax` adapts them to `format`:
/// - The results of parallel calls are sorted by their calls.
/// - A system message that the format has no place for joins the first one if it follows that
///   directly, and otherwise becomes text of the user's.
/// Throws an Error that names any other message that the format would drop.
void place_messages(Json& messages, const ChatFormat& format, const OutputSyntax& syntax,
                    bool has_tools);

/// Moves a leading system message of `messages`, which `place_messages` has rewritten, to the start
/// of the user's first message if the format refuses it. If the format drops it only because no
/// message of the user's ends the conversation, it starts the user's last one.
void keep_system_text(Json& messages, RoleProbe& probe);

}  // namespace kbit::text
