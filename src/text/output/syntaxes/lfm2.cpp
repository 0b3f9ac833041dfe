// LFM2.5: <|tool_call_start|>[f(a='x', n=1), g()]<|tool_call_end|>
#include "text/output/tool_syntax.h"

namespace kbit::text {

extern const ToolSyntax kLfm2Calls{
    .name = "lfm2",
    .opener = "<|tool_call_start|>",
    .bracket = "[",
    .heads = {"$NAME("},
    .arguments = {.kind = ArgumentSyntax::Kind::python, .after_key = "=", .separator = ", "},
    .tail = ")",
    .separator = ", ",
    .closer = "]<|tool_call_end|>",
    .variants = {.separators = {",~"}, .text_may_follow = true}};

}  // namespace kbit::text
