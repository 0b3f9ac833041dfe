// Calls stand between <｜tool▁calls▁begin｜> and <｜tool▁calls▁end｜>, and each of them between
// <｜tool▁call▁begin｜> and <｜tool▁call▁end｜>:
// DeepSeek-V3-0324 and R1-0528:   function<｜tool▁sep｜>f\n```json\n{...}\n```
// DeepSeek-V3.1:                  f<｜tool▁sep｜>{...}
// The templates render calls, but leave it to the system message to describe the tools.
#include <algorithm>
#include <string>

#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include "base/json_numbers.h"
#include "base/strings.h"
#include "text/chat/chat_format.h"
#include "text/output/call_pattern.h"
#include "text/output/history.h"
#include "text/output/output_parser.h"
#include "text/output/tool_syntax.h"

namespace kbit::text {
namespace {

/// DeepSeek's own templates take arguments as JSON text. TRL's and llama.cpp's take an object.
enum class ArgumentsAs { object, text };

/// Gives answers with calls the members that the templates need.
void complete_calls(Json& messages, ArgumentsAs form) {
  for (Json& message : messages) {
    if (message["role"] != "assistant") continue;
    if (message["content"].is_null()) message["content"] = "";
    if (!has_list(message, "tool_calls")) {
      message.erase("tool_calls");
      continue;
    }
    for (Json& call : message["tool_calls"]) {
      if (!call.contains("function") || !call["function"].is_object()) continue;
      call["type"] = "function";
      Json& arguments = call["function"]["arguments"];
      if (arguments.is_null()) arguments = Json::object();
      if (form == ArgumentsAs::text && !arguments.is_string()) arguments = dump_json(arguments);
    }
  }
}

void move_tools_into_system_message(const ToolSyntax& syntax, Json& request) {
  if (!has_list(request, "tools")) return;
  std::string listed = "You may call these tools:\n";
  for (const Json& tool : request["tools"])
    listed += dump_json(tool.contains("function") ? tool["function"] : tool) + "\n";
  request.erase("tools");
  listed += fmt::format(
      "To call one, write its name for NAME and a JSON object for ARGUMENTS "
      "in:\n{}{}{}ARGUMENTS{}{}",
      syntax.opener, syntax.bracket, replace_all(syntax.heads[0], kNamePlaceholder, "NAME"),
      syntax.tail, syntax.closer);
  Json& messages = request["messages"];
  // Some templates keep only the last system message.
  const auto last = std::find_if(messages.rbegin(), messages.rend(), [](const Json& message) {
    return string_member(message, "role") == "system" && !string_member(message, "content").empty();
  });
  if (last != messages.rend()) {
    (*last)["content"] = string_member(*last, "content") + "\n\n" + listed;
  } else {
    messages.insert(messages.begin(), Json{{"role", "system"}, {"content", listed}});
  }
}

/// The templates of the first V3 and R1, and of R1's distillations, garble or drop a later call.
bool renders_later_call(const ToolSyntax& syntax, ArgumentsAs form, const ChatFormat& format) {
  Json messages = Json::parse(R"([{"role": "user", "content": "Hi"},
      {"role": "assistant", "tool_calls": [{"function": {"name": "first"}}]},
      {"role": "tool", "content": "Done"}, {"role": "assistant", "content": "Done"},
      {"role": "user", "content": "Hi"}, {"role": "assistant",
        "tool_calls": [{"function": {"name": "mark", "arguments": {"key": "value"}}}]}])");
  complete_calls(messages, form);
  return !find_tool_calls(syntax, format.render_sample(messages.dump()), "mark").empty();
}

const ToolSyntax kFencedCalls{
    .name = "deepseek_v3",
    .opener = "<｜tool▁calls▁begin｜>",
    .bracket = "<｜tool▁call▁begin｜>",
    .heads = {"function<｜tool▁sep｜>$NAME\n```json\n"},
    .tail = "\n```<｜tool▁call▁end｜>",
    .separator = "\n<｜tool▁call▁begin｜>",
    .closer = "<｜tool▁calls▁end｜>",
    .variants = {.separators = {"~<｜tool▁call▁begin｜>"}, .text_may_follow = true}};

const ToolSyntax kUnfencedCalls{.name = "deepseek_v31",
                                .opener = kFencedCalls.opener,
                                .bracket = kFencedCalls.bracket,
                                .heads = {"$NAME<｜tool▁sep｜>"},
                                .tail = "<｜tool▁call▁end｜>",
                                .separator = kFencedCalls.bracket,
                                .closer = kFencedCalls.closer,
                                .variants = kFencedCalls.variants};

/// Returns the version of `Calls` for the templates that take arguments in this form.
template <const ToolSyntax& Calls, ArgumentsAs Form>
ToolSyntax version_of_calls() {
  ToolSyntax syntax = Calls;
  syntax.detect = [](const ChatFormat& format) { return renders_later_call(Calls, Form, format); };
  syntax.adapt = [](Json& request) {
    complete_calls(request["messages"], Form);
    move_tools_into_system_message(Calls, request);
  };
  return syntax;
}

}  // namespace

extern const ToolSyntax kDeepSeekV3Calls = version_of_calls<kFencedCalls, ArgumentsAs::text>();
extern const ToolSyntax kDeepSeekV31Calls = version_of_calls<kUnfencedCalls, ArgumentsAs::text>();
extern const ToolSyntax kDeepSeekV3ObjectCalls =
    version_of_calls<kFencedCalls, ArgumentsAs::object>();
extern const ToolSyntax kDeepSeekV31ObjectCalls =
    version_of_calls<kUnfencedCalls, ArgumentsAs::object>();

}  // namespace kbit::text
