// Llama 3.1 and 3.2: {"name": "f", "parameters": {...}}
#include "text/output/tool_syntax.h"

namespace kbit::text {

extern const ToolSyntax kLlama3JsonCalls{
    .name = "llama3_json",
    .heads = {R"({~"name":~"$NAME",~"parameters":~)", R"({~"name":~"$NAME",~"arguments":~)",
              R"({~"type":~"function",~"name":~"$NAME",~"parameters":~)"},
    .tail = "~}",
    .optional_token = "<|python_tag|>"};

}  // namespace kbit::text
