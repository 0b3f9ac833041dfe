// Qwen3-Coder, Qwen3.5 and later, Nemotron 3 and LFM3:
// <tool_call>\n<function=f>\n<parameter=a>\nx\n</parameter>\n</function>\n</tool_call>
#include "text/output/tool_syntax.h"

namespace kbit::text {

extern const ToolSyntax kQwen3CoderCalls{
    .name = "qwen3_coder",
    .opener = "<tool_call>",
    .heads = {"\n<function=$NAME>"},
    .arguments = {.kind = ArgumentSyntax::Kind::bare,
                  .before_key = "\n<parameter=",
                  .after_key = ">\n",
                  .padding = "\n",
                  .after_value = "</parameter>"},
    .tail = "\n</function>\n</tool_call>",
    .separator = "~<tool_call>",
    .closer = "~",
    .variants = {.heads = {"~<function=$NAME>"},
                 .tails = {"~</function>~</tool_call>", "~</function>"},
                 .unopened_heads = {"<function=$NAME>"},
                 .unopened_heads_follow_text = true,
                 .ends_reasoning = true,
                 .text_may_follow = true}};

}  // namespace kbit::text
