// Gemma 4: <|channel>thought\nreasoning<channel|><|tool_call>call:f{a:<|"|>x<|"|>,n:1}<tool_call|>
// The model stops at <|tool_response>. The results and its answer then continue the same turn.
#include <utility>

#include <nlohmann/json.hpp>

#include "text/output/history.h"
#include "text/output/reasoning_syntax.h"
#include "text/output/tool_syntax.h"

namespace kbit::text {
namespace {

/// In Google's own form, one message holds the calls, their results and the answer after them.
void split_after_tool_responses(Json& messages) {
  for (Json& message : std::exchange(messages, Json::array())) {
    if (has_list(message, "tool_responses") && !string_member(message, "content").empty()) {
      Json answer = further_answer(message);
      std::swap(answer["content"], message["content"]);
      messages.push_back(std::exchange(message, std::move(answer)));
    }
    messages.push_back(std::move(message));
  }
}

/// The template would write a message's content after the results of its calls, and end the turn.
void put_content_before_calls(Json& request) {
  separate_calls_from_content(request["messages"], Json::object());
}

}  // namespace

extern const ToolSyntax kGemma4Calls{
    .name = "gemma4",
    .opener = "<|tool_call>",
    .heads = {"call:$NAME{"},
    .arguments = {.kind = ArgumentSyntax::Kind::delimited,
                  .after_key = ":",
                  .separator = ",",
                  .delimiter = R"(<|"|>)",
                  .sorts_keys = true},
    .tail = "}<tool_call|>",
    .separator = "<|tool_call>",
    .variants = {.heads = {":$NAME{"}, .ends_reasoning = true, .text_may_follow = true},
    .split_answers = split_after_tool_responses,
    .adapt = put_content_before_calls};

extern const ReasoningSyntax kGemma4Thoughts{.names = {"gemma4"},
                                             .signatures = {"<|channel>thought"},
                                             .opener = "<|channel>thought",
                                             .closer = "<channel|>",
                                             .stop_tokens = {"<turn|>", "<|tool_response>"}};

}  // namespace kbit::text
