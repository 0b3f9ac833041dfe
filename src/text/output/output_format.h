// The reasoning and the tool calls that one output may contain.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "kbit/tokenizer.h"
#include "text/output/parameter_types.h"
#include "text/output/reasoning_syntax.h"
#include "text/output/tool_syntax.h"

namespace kbit::text {

class Tokenizer;

/// Valid UTF-8 never contains this byte. The grammar and the parser both see a special token as its
/// string between two of these bytes, so neither mistakes ordinary text for the token.
inline constexpr int kSpecialMark = 0xFF;
std::string marked_as_special(std::string_view spelling);

enum class Reasoning {
  none,
  /// The output may start with reasoning.
  possible,
  /// The prompt has already opened the reasoning block.
  begun,
};

struct OutputFormat {
  /// Sets the reasoning syntax, and the state in which the model starts after `prompt`.
  void expect_reasoning(const ReasoningSyntax& expected, const RenderedChat& prompt,
                        const Tokenizer& tokenizer);
  /// Corrects that state for an answer that continues `prefill`. Call it after `expect_reasoning`.
  void expect_continuation(std::string_view prefill);
  bool has_channels() const {
    return reasoning != Reasoning::none && reasoning_syntax->has_channels();
  }
  /// Whether a call may begin before the reasoning is closed.
  bool calls_may_end_reasoning() const {
    return reasoning != Reasoning::none && !has_channels() && calls_may_follow_text &&
           !tools.empty() && syntax->variants.ends_reasoning;
  }
  /// Sets `special_markers`, and returns their ids, which detokenizing must not skip.
  std::vector<TokenId> find_special_markers(const Tokenizer& tokenizer);
  /// Returns `text` as the grammar and the parser match it, with special tokens marked.
  std::string spelled(std::string_view text) const;
  /// Returns the syntax of the arguments, with special tokens marked.
  ArgumentSyntax spelled_arguments() const;

  Reasoning reasoning = Reasoning::none;
  /// The names of the tools that may be called. If there are any, `syntax` is set.
  std::vector<std::string> tools;
  /// Those of `tools` whose arguments may be any object. Only their calls may have the name last,
  /// since a schema cannot be enforced before the tool is known.
  std::vector<std::string> non_strict_tools;
  const ToolSyntax* syntax = nullptr;
  const ReasoningSyntax* reasoning_syntax = &kThinkTags;
  /// The types of bare values. Without an entry, a value that is valid JSON is read as JSON.
  std::shared_ptr<const ToolTypes> tool_types;
  /// False if an answer is either calls or JSON, whose strings may then hold an opener.
  bool calls_may_follow_text = true;
  /// The markers that are special tokens. Only the token counts as such a marker, never its text.
  std::vector<std::string_view> special_markers;
};

}  // namespace kbit::text
