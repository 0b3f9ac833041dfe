// Hermes, Qwen2.5, Qwen3 and Granite 4:
// <tool_call>\n{"name": "f", "arguments": {...}}\n</tool_call>
#include "text/output/tool_syntax.h"

namespace kbit::text {

extern const ToolSyntax kHermesCalls{.name = "hermes",
                                     .opener = "<tool_call>",
                                     .heads = {"\n{\"name\": \"$NAME\", \"arguments\": "},
                                     .tail = "}\n</tool_call>",
                                     .separator = "\n<tool_call>"};

}  // namespace kbit::text
