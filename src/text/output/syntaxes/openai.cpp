// gpt-oss, in OpenAI's Harmony format. Each message follows `<|start|>assistant`:
//   <|channel|>analysis<|message|>reasoning<|end|>
//   <|channel|>final<|message|>answer<|return|>
//   <|channel|>commentary to=functions.f <|constrain|>json<|message|>{...}<|call|>
#include <map>
#include <string>
#include <utility>

#include <nlohmann/json.hpp>

#include "text/output/history.h"
#include "text/output/reasoning_syntax.h"
#include "text/output/tool_syntax.h"

namespace kbit::text {
namespace {

/// The template writes only the first call of a message, and names a result after the last call.
/// So each of several parallel calls gets a message of its own, which its result follows.
void pair_calls_with_results(Json& messages) {
  Json given = std::exchange(messages, Json::array());
  for (size_t next = 0; next < given.size();) {
    Json message = std::move(given[next++]);
    if (!has_list(message, "tool_calls") || message["tool_calls"].size() == 1) {
      messages.push_back(std::move(message));
      continue;
    }
    Json calls = std::move(message["tool_calls"]);
    std::multimap<std::string, size_t> unanswered;
    for (size_t i = 0; i < calls.size(); ++i) unanswered.emplace(string_member(calls[i], "id"), i);
    // A result whose id is unknown belongs to the call at its own position.
    std::multimap<size_t, Json> results;
    for (; next < given.size() && given[next]["role"] == "tool"; ++next) {
      const std::string id = string_member(given[next], "tool_call_id");
      const auto call = unanswered.lower_bound(id);
      const bool is_known = call != unanswered.end() && call->first == id;
      const size_t index = is_known ? call->second : results.size() % calls.size();
      if (is_known) unanswered.erase(call);
      results.emplace(index, std::move(given[next]));
    }
    auto result = results.begin();
    for (size_t i = 0; i < calls.size(); ++i) {
      message["tool_calls"] = Json::array({std::move(calls[i])});
      messages.push_back(std::exchange(message, further_answer(message)));
      for (; result != results.end() && result->first == i; ++result)
        messages.push_back(std::move(result->second));
    }
  }
}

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
    .stop_tokens = {"<|return|>", "<|call|>"}};

}  // namespace kbit::text
