// Llama 3.1 and 3.2: {"name": "f", "parameters": {...}}
#include <string_view>
#include <vector>

#include "text/output/tool_syntax.h"

namespace kbit::text {
namespace {

const std::vector<std::string_view> kLlamaHeadVariants{
    R"({~"name"~:~"$NAME"~,~"parameters"~:~)", R"({~"name"~:~"$NAME"~,~"arguments"~:~)",
    R"({~"type"~:~"function"~,~"name"~:~"$NAME"~,~"parameters"~:~)",
    R"({~"type"~:~"function"~,~"name"~:~"$NAME"~,~"arguments"~:~)"};

}  // namespace

extern const ToolSyntax kLlama3JsonCalls{
    .name = "llama3_json",
    .heads = {R"({~"name":~"$NAME",~"parameters":~)", R"({~"name":~"$NAME",~"arguments":~)",
              R"({~"type":~"function",~"name":~"$NAME",~"parameters":~)"},
    .tail = "~}",
    .optional_token = "<|python_tag|>",
    .variants = {.heads = kLlamaHeadVariants,
                 .tails = {R"(~,~"type"~:~"function"~})"},
                 .separators = {"~;~"},
                 .unopened_heads = kLlamaHeadVariants,
                 .unopened_heads_follow_text = true,
                 .nameless_heads = {R"({~"parameters"~:~)", R"({~"arguments"~:~)",
                                    R"({~"type"~:~"function"~,~"parameters"~:~)",
                                    R"({~"type"~:~"function"~,~"arguments"~:~)"},
                 .late_name = R"(~,~"name"~:~"$NAME")",
                 .text_may_follow = true}};

}  // namespace kbit::text
