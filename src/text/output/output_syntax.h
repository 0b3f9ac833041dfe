// The lists of tool call and reasoning syntaxes, and their detection from a chat template.
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "base/json.h"
#include "kbit/tokenizer.h"
#include "text/output/reasoning_syntax.h"
#include "text/output/tool_syntax.h"

namespace kbit::text {

class Tokenizer;

std::span<const ToolSyntax* const> tool_syntaxes();
std::span<const ReasoningSyntax* const> reasoning_syntaxes();

// These four return null if there is no such syntax.
const ToolSyntax* find_tool_syntax(std::string_view name);
const ReasoningSyntax* find_reasoning_syntax(std::string_view name);
const ToolSyntax* detect_tool_syntax(const ChatFormat& format);
const ReasoningSyntax* detect_reasoning_syntax(const ChatFormat& format);

/// Whether the format writes the text with which a call in `syntax` starts.
bool writes_opener_of(const ToolSyntax& syntax, const ChatFormat& format);

/// Returns the ids that end an output in the format's syntax, whatever the model's configs say.
std::vector<TokenId> syntax_stop_ids(const ChatFormat& format, const Tokenizer& tokenizer);

/// The syntaxes of one chat template. Either may be null.
struct OutputSyntax {
  /// Throws an Error if the model does not know the `reasoning_effort` that `request` sets, or else
  /// that of `format`.
  void check_effort(const Json& request, const ChatFormat& format) const;
  /// Puts earlier reasoning, calls and results where the template expects them. `request` is an
  /// object that `chat_variables` accepts.
  void adapt(Json& request) const;

  const ReasoningSyntax* reasoning = nullptr;
  const ToolSyntax* tools = nullptr;
};

}  // namespace kbit::text
