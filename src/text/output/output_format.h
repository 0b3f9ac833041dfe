// The syntax of reasoning and tool calls in a model's output.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "kbit/tokenizer.h"

namespace kbit::text {

class Tokenizer;

/// Calls are written as `opener bracket CALL (separator CALL)* closer`, and each CALL as
/// `before_name NAME after_name ARGUMENTS after_arguments`.
struct ToolSyntax {
  /// The name of vLLM's tool call parser for this syntax.
  std::string_view name;
  /// If the opener is empty, a call must be the whole output.
  std::string_view opener;
  std::string_view bracket;
  std::string_view before_name;
  std::string_view after_name;
  std::string_view after_arguments;
  /// If the separator is empty, there can be only one call.
  std::string_view separator;
  std::string_view closer;
  /// A special token that may come before a call that has no opener.
  std::string_view optional_token;
};

std::span<const ToolSyntax> tool_syntaxes();
/// Returns the syntax with this name, or null.
const ToolSyntax* find_tool_syntax(std::string_view name);

/// Valid UTF-8 never contains this byte. The grammar and the parser both see a special token as its
/// string between two of these bytes, so neither mistakes ordinary text for the token.
inline constexpr int kSpecialMark = 0xFF;
std::string marked_as_special(std::string_view spelling);

/// The white space that may stand around markers.
inline constexpr std::string_view kBlanks = " \t\r\n";
inline constexpr std::string_view kReasoningOpener = "<think>";
inline constexpr std::string_view kReasoningCloser = "</think>";

enum class Reasoning {
  none,
  /// The output may start with reasoning.
  possible,
  /// The prompt has already opened the reasoning block.
  begun,
};

/// Returns the reasoning state in which a reasoning model starts after `prompt`.
Reasoning reasoning_after(const RenderedChat& prompt, const Tokenizer& tokenizer);

/// The reasoning and the tool calls that one output may contain.
struct OutputFormat {
  /// Returns the possible starts of a call, for a syntax without an opener.
  std::vector<std::string> call_starts() const;
  /// Sets `special_markers`, and returns their ids, which detokenizing must not skip.
  std::vector<TokenId> find_special_markers(const Tokenizer& tokenizer);
  /// Returns `text` as the grammar and the parser match it, with special tokens marked.
  std::string spelled(std::string_view text) const;

  Reasoning reasoning = Reasoning::none;
  /// The names of the tools that may be called. If there are any, `syntax` is set.
  std::vector<std::string> tools;
  const ToolSyntax* syntax = nullptr;
  /// False if an answer is either calls or JSON, whose strings may then hold an opener.
  bool calls_may_follow_text = true;
  /// The markers that are special tokens. Only the token counts as such a marker, never its text.
  std::vector<std::string_view> special_markers;
};

}  // namespace kbit::text
