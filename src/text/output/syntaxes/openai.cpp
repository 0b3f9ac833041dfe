// gpt-oss, in OpenAI's Harmony format. Each message follows `<|start|>assistant`:
//   <|channel|>analysis<|message|>reasoning<|end|>
//   <|channel|>final<|message|>answer<|return|>
//   <|channel|>commentary to=functions.f <|constrain|>json<|message|>{...}<|call|>
#include <string>

#include <nlohmann/json.hpp>

#include "text/output/history.h"
#include "text/output/reasoning_syntax.h"
#include "text/output/tool_syntax.h"

namespace kbit::text {
namespace {

/// The template writes the content before a call as reasoning, and refuses a call that has both.
void join_preambles_to_reasoning(Json& request) {
  complete_tools(request);
  for (Json& message : request["messages"]) {
    const std::string content = string_member(message, "content");
    if (!has_list(message, "tool_calls") || content.empty()) continue;
    const std::string reasoning = take_reasoning(message);
    message["content"] = reasoning.empty() ? content : reasoning + "\n" + content;
  }
}

}  // namespace

extern const ToolSyntax kHarmonyCalls{
    .name = "openai",
    .heads = {" to=functions.$NAME<|channel|>commentary json<|message|>",
              " to=functions.$NAME<|channel|>commentary~<|constrain|>json<|message|>",
              "<|channel|>commentary to=functions.$NAME~<|constrain|>json<|message|>",
              "<|channel|>commentary to=functions.$NAME json<|message|>",
              "<|channel|>commentary to=functions.$NAME<|message|>"},
    .variants = {.heads = {" to=functions.$NAME<|channel|>commentary<|message|>",
                           " to=functions.$NAME<|channel|>analysis<|message|>",
                           " to=functions.$NAME<|channel|>analysis json<|message|>",
                           " to=functions.$NAME<|channel|>analysis~<|constrain|>json<|message|>",
                           "<|channel|>analysis to=functions.$NAME<|message|>",
                           "<|channel|>analysis to=functions.$NAME json<|message|>",
                           "<|channel|>analysis to=functions.$NAME code<|message|>",
                           "<|channel|>analysis to=functions.$NAME~<|constrain|>json<|message|>"}},
    // The template writes only the first call of a message, and names a result after the last call.
    .split_answers = pair_calls_with_results,
    .adapt = join_preambles_to_reasoning};

extern const ReasoningSyntax kHarmonyChannels{
    .names = {"openai_gptoss"},
    .signatures = {"<|channel|>analysis"},
    .opener = "<|channel|>analysis<|message|>",
    .closer = "<|end|>",
    .next_message = "<|start|>assistant",
    .answer_openers = {"<|channel|>final<|message|>",
                       "<|channel|>final <|constrain|>json<|message|>"},
    .preamble_opener = "<|channel|>commentary<|message|>",
    .stop_tokens = {"<|return|>", "<|call|>"},
    .efforts = {"low", "medium", "high"}};

}  // namespace kbit::text
