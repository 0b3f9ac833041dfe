// How models mark their reasoning and their tool calls in the text of an answer.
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
  /// That of vLLM's parser.
  std::string_view name;
  /// Without one, a call must be the whole answer.
  std::string_view opener;
  std::string_view bracket;
  std::string_view before_name;
  std::string_view after_name;
  std::string_view after_arguments;
  /// Without one, there is only one call.
  std::string_view separator;
  std::string_view closer;
  /// A special token that may come before a call that has no opener.
  std::string_view optional_token;
};

std::span<const ToolSyntax> tool_syntaxes();
/// Null if there is none of this name.
const ToolSyntax* find_tool_syntax(std::string_view name);

/// No text holds this byte. The grammar and the parser both read a special token as its spelling
/// between two of them, so neither mistakes text for the token that it spells.
inline constexpr int kSpecialMark = 0xFF;
std::string marked_as_special(std::string_view spelling);

/// The white space that may stand around markers.
inline constexpr std::string_view kBlanks = " \t\r\n";
inline constexpr std::string_view kReasoningOpener = "<think>";
inline constexpr std::string_view kReasoningCloser = "</think>";

enum class Reasoning {
  none,
  /// The answer may start with it.
  possible,
  /// The prompt has opened it.
  begun,
};

/// For a model that reasons, from the end of its prompt.
Reasoning reasoning_after(const RenderedChat& prompt, const Tokenizer& tokenizer);

/// What one answer may hold.
struct OutputFormat {
  /// What a call starts with, if it has no opener.
  std::vector<std::string> call_starts() const;
  /// Sets `special_markers`, and gives their ids, which must be left in the text for the parser.
  std::vector<TokenId> find_special_markers(const Tokenizer& tokenizer);
  /// A part of the syntax as the grammar and the parser look for it, with special tokens marked.
  std::string spelled(std::string_view text) const;

  Reasoning reasoning = Reasoning::none;
  /// The names of those that may be called. With any, there is a syntax.
  std::vector<std::string> tools;
  const ToolSyntax* syntax = nullptr;
  /// False if an answer is either calls or JSON, whose strings may then hold an opener.
  bool calls_may_follow_text = true;
  /// The markers that are special tokens. Only the token counts as such a marker, never its
  /// letters.
  std::vector<std::string_view> special_markers;
};

}  // namespace kbit::text
