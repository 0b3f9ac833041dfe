// The fallback for chat templates that know no tools: a prelude that writes tools, their calls and
// their results into the text of messages. Training, chat and the server all use it.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "base/json.h"
#include "text/chat/chat_format.h"

namespace kbit::text {

/// Returns a template that runs the prelude and then `source`. `needs_parts` says whether `source`
/// reads content only as a list of parts.
std::string with_tool_prelude(std::string_view source, bool needs_parts);
/// As `with_tool_prelude`, but `source` still lists the tools, in the words that its model knows.
std::string with_call_prelude(std::string_view source, bool needs_parts);
bool has_tool_prelude(std::string_view source);
/// An adapter keeps the template that it was trained with, whose prelude may be an older one that
/// escapes nothing. Returns `source` with the current prelude, or nothing if it needs no change.
std::optional<std::string> with_current_prelude(std::string source);

/// Returns a request of a question and an answer, to test a format with. The tool's name is the
/// probe string mark_A, and the answer's call holds mark_B and mark_C.
Json tool_probe(bool lists_tool, bool has_call);
/// Returns `request` with a result in the role `role`, which holds mark_D.
Json with_probe_result(Json request, const std::string& role);
/// Returns whether the rendered `request` shows all of its probe strings (mark_A to mark_D), or
/// nothing if the format rejects it.
std::optional<bool> renders_probes(const ChatFormat& format, const Json& request);

}  // namespace kbit::text
