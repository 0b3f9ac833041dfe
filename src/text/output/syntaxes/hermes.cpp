// Hermes, Qwen2.5, Qwen3 and Granite 4:
// <tool_call>\n{"name": "f", "arguments": {...}}\n</tool_call>
#include "text/output/tool_syntax.h"

namespace kbit::text {
namespace {

ToolSyntax hermes_calls(bool is_native) {
  return {.name = "hermes",
          .opener = "<tool_call>",
          .heads = {"\n{\"name\": \"$NAME\", \"arguments\": "},
          .tail = "}\n</tool_call>",
          .separator = "\n<tool_call>",
          .variants = {.heads = {R"(~{~"name"~:~"$NAME"~,~"arguments"~:~)"},
                       .tails = {"~}~</tool_call>", "~}"},
                       .separators = {"~<tool_call>"},
                       .ends_reasoning = is_native,
                       .text_may_follow = is_native}};
}

}  // namespace

extern const ToolSyntax kHermesCalls = hermes_calls(true);
extern const ToolSyntax kFallbackCalls = hermes_calls(false);

}  // namespace kbit::text
