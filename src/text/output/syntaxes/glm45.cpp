// GLM-4.7: <tool_call>f<arg_key>a</arg_key><arg_value>x</arg_value></tool_call>
// GLM-4.5 and 4.6 put a line break before each key, each value and the closing tag.
#include "text/output/tool_syntax.h"

namespace kbit::text {

extern const ToolSyntax kGlm45Calls{
    .name = "glm45",
    .opener = "<tool_call>",
    .heads = {"$NAME"},
    .arguments = {.kind = ArgumentSyntax::Kind::bare,
                  .before_key = "\n<arg_key>",
                  .after_key = "</arg_key>\n<arg_value>",
                  .after_value = "</arg_value>"},
    .tail = "\n</tool_call>",
    .separator = "\n<tool_call>",
    .variants = {.tails = {"~</tool_call>"}, .ends_reasoning = true, .text_may_follow = true}};

extern const ToolSyntax kGlm47Calls{
    .name = "glm47",
    .opener = "<tool_call>",
    .heads = {"$NAME"},
    .arguments = {.kind = ArgumentSyntax::Kind::bare,
                  .before_key = "<arg_key>",
                  .after_key = "</arg_key><arg_value>",
                  .after_value = "</arg_value>"},
    .tail = "</tool_call>",
    .separator = "<tool_call>",
    .variants = {.tails = {"~</tool_call>"}, .ends_reasoning = true, .text_may_follow = true}};

}  // namespace kbit::text
