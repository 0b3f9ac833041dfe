// Olmo 3: <function_calls>f(a="x", n=1)\ng()</function_calls>
#include "text/output/tool_syntax.h"

namespace kbit::text {

extern const ToolSyntax kOlmo3Calls{
    .name = "olmo3",
    .opener = "<function_calls>",
    .heads = {"$NAME("},
    .arguments = {.kind = ArgumentSyntax::Kind::python, .after_key = "=", .separator = ", "},
    .tail = ")",
    .separator = "\n",
    .closer = "</function_calls>",
    .variants = {
        .heads = {"~$NAME("}, .tails = {")~"}, .separators = {""}, .unopened_heads = {"$NAME("}}};

}  // namespace kbit::text
