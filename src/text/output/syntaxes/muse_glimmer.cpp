// Muse Glimmer. Each message follows `<|start|>assistant`, and the last ends in <|eot|>:
//   to=self<|message|>reasoning<|eom|>
//   to=user<|message|>answer<|eom|>
//   to=f<|message|><atem:function_calls>\n<atem:invoke name="f">\n
//       <atem:parameter name="a">x</atem:parameter>\n</atem:invoke>\n</atem:function_calls><|eom|>
#include <utility>

#include <nlohmann/json.hpp>

#include "text/output/history.h"
#include "text/output/reasoning_syntax.h"
#include "text/output/tool_syntax.h"

namespace kbit::text {
namespace {

/// The template would drop the content of a message that has calls.
void keep_content_before_calls(Json& request) {
  complete_tools(request);
  separate_calls_from_content(request["messages"], Json{{"end_turn", false}});
}

/// The template's name for `reasoning_effort` is `reasoning_strength`.
void rename_reasoning_effort(Json& request) {
  const auto variables = request.find("chat_template_kwargs");
  if (variables == request.end() || !variables->contains("reasoning_effort")) return;
  Json effort = variables->at("reasoning_effort");
  variables->emplace("reasoning_strength", std::move(effort));
}

}  // namespace

extern const ToolSyntax kMuseGlimmerCalls{
    .name = "muse_glimmer",
    .heads = {" to=$NAME<|message|><atem:function_calls>\n<atem:invoke name=\"$NAME\">"},
    .arguments = {.kind = ArgumentSyntax::Kind::bare,
                  .before_key = "\n<atem:parameter name=\"",
                  .after_key = "\">",
                  .after_value = "</atem:parameter>"},
    .tail = "\n</atem:invoke>\n</atem:function_calls>",
    .separator = "<|eom|><|start|>assistant",
    .adapt = keep_content_before_calls};

extern const ReasoningSyntax kMuseGlimmerChannels{
    .names = {"muse_glimmer"},
    .signatures = {"to=self<|message|>"},
    .opener = " to=self<|message|>",
    .closer = "<|eom|>",
    .next_message = "<|start|>assistant",
    .answer_openers = {" to=user<|message|>", "<|message|>"},
    .stop_tokens = {"<|eot|>"},
    .adapt = rename_reasoning_effort};

}  // namespace kbit::text
