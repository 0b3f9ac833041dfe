// Ollama runs Go templates, not Jinja. Rather than translate code, kbit renders sample chats and
// records what the template writes between their parts.
#pragma once

#include <array>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "text/chat/chat_format.h"

namespace kbit::ollama {

enum Part { start, question, answer, call, result, end };

/// The position of a user message (a "question") in its chat.
enum Place { earlier, last_question, last_message };

/// Everything that the template's text between two parts may depend on.
enum Aspect { next, previous, place, has_system, has_tools, thinking };
using Situation = std::array<int, thinking + 1>;

/// A request's `enable_thinking`.
enum Thinking { unsaid, switched_off, switched_on };

// In the text between parts, these placeholders mark the system message, the list of tools, and the
// ids of the previous and the next tool call or result.
inline constexpr std::string_view kSystemMark = "kbitSystemMark";
inline constexpr std::string_view kToolsMark = "kbitToolsMark";
inline constexpr std::string_view kPreviousIdMark = "kbitPreviousIdMark";
inline constexpr std::string_view kNextIdMark = "kbitNextIdMark";

/// How a template writes JSON.
struct JsonStyle {
  /// Whether commas and colons have a space after them.
  bool spaced = true;
  /// The indentation per level. 0 puts everything on one line.
  int indent = 0;
};

struct ToolsOutline {
  JsonStyle style;
  /// Whether a tool is written without its `{"type": "function", "function": …}`.
  bool is_bare = false;
  std::string between_tools;
  JsonStyle argument_style;
  std::string between_name_and_arguments;
  bool keeps_text_beside_calls = true;
  /// Whether results are written as JSON strings.
  bool quotes_results = false;
};

struct ChatOutline {
  /// Returns nothing if the template does not write a user message verbatim.
  static std::optional<ChatOutline> of(const text::ChatFormat& format);

  /// The text that the template writes between two parts, in each situation.
  std::map<Situation, std::string> between;
  std::optional<ToolsOutline> tools;
  /// Whether the template has a switch for thinking in <think> tags.
  bool can_think = false;
  /// What the outline fails to capture.
  std::vector<std::string> warnings;
};

}  // namespace kbit::ollama
