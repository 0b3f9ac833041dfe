#include "text/output/history.h"

#include <utility>

#include <nlohmann/json.hpp>

namespace kbit::text {

bool has_list(const Json& object, const char* key) {
  const auto found = object.find(key);
  return found != object.end() && found->is_array() && !found->empty();
}

std::string string_member(const Json& object, const char* key) {
  const auto found = object.find(key);
  return found != object.end() && found->is_string() ? found->get<std::string>() : "";
}

std::string take_reasoning(Json& message) {
  std::string reasoning;
  for (const char* key : {"reasoning_content", "thinking", "reasoning"}) {
    if (reasoning.empty()) reasoning = string_member(message, key);
    message.erase(key);
  }
  return reasoning;
}

Json further_answer(const Json& message) {
  Json answer{{"role", "assistant"}, {"content", ""}};
  if (message.contains("weight")) answer["weight"] = message["weight"];
  return answer;
}

void separate_calls_from_content(Json& messages, const Json& unfinished) {
  for (Json& message : std::exchange(messages, Json::array())) {
    if (has_list(message, "tool_calls") && !string_member(message, "content").empty()) {
      Json calls = further_answer(message);
      calls["tool_calls"] = std::move(message["tool_calls"]);
      message.erase("tool_calls");
      message.update(unfinished);
      messages.push_back(std::exchange(message, std::move(calls)));
    }
    messages.push_back(std::move(message));
  }
}

void complete_tools(Json& request) {
  if (!has_list(request, "tools")) return;
  for (Json& tool : request["tools"]) {
    if (!tool.contains("function") || !tool["function"].is_object()) continue;
    tool["function"].emplace("description", "");
    tool["function"].emplace("parameters", Json::object());
  }
}

}  // namespace kbit::text
