#include "text/output/history.h"

#include <map>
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

bool is_result_message(const Json& message) {
  const Json& role = message["role"];
  return role != "system" && role != "user" && role != "assistant";
}

void append_paragraph(Json& content, const Json& more) {
  if (content.is_string() && more.is_string()) {
    auto& text = content.get_ref<std::string&>();
    const auto& added = more.get_ref<const std::string&>();
    if (!text.empty() && !added.empty()) text += "\n\n";
    text += added;
    return;
  }
  const auto as_parts = [](const Json& given) {
    return given.is_array() ? given : Json::array({Json{{"type", "text"}, {"text", given}}});
  };
  content = as_parts(content);
  for (const Json& parts : {as_parts("\n\n"), as_parts(more)})
    content.insert(content.end(), parts.begin(), parts.end());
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

Json invalid_arguments(std::string text) {
  return {{"INVALID_JSON", std::move(text)}};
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
