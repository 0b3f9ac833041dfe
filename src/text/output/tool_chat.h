#pragma once

#include <string_view>

#include "text/chat/chat_format.h"
#include "text/output/tool_syntax.h"

namespace kbit::text {

/// How a model is prompted with tools, and how it writes their calls.
struct ToolChat {
  /// The model's own format, or the fallback template if that knows no tools.
  ChatFormat format;
  /// Null if the format writes calls in an unknown syntax, or has no place for them.
  const ToolSyntax* syntax = nullptr;
};

/// `parser` is the value of --tool-call-parser. Throws an Error if it contradicts the template.
ToolChat find_tool_chat(const ChatFormat& chat, std::string_view parser = "auto");

}  // namespace kbit::text
