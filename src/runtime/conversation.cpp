#include <utility>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/json_numbers.h"
#include "base/utf8.h"
#include "kbit/tokenizer.h"

namespace kbit {

Conversation::Conversation() : json_(R"({"messages":[]})") {}

Conversation Conversation::from_json(std::string_view json) {
  Json request = parse_json_as_spelled(json, "the conversation");
  if (request.is_array()) request = Json{{"messages", std::move(request)}};
  if (!request.is_object() || !request.contains("messages") || !request["messages"].is_array()) {
    throw error("the conversation has no list of messages")
        .cure(R"(write it as {{"messages": [{{"role": "user", "content": "Hi"}}]}})");
  }
  Conversation conversation;
  conversation.json_ = dump_json(request);
  return conversation;
}

Conversation& Conversation::add(std::string_view role, std::string_view content,
                                std::string_view reasoning) {
  utf8::require_valid(role, "the role");
  utf8::require_valid(content, "the message");
  utf8::require_valid(reasoning, "the reasoning");
  Json request = parse_json_as_spelled(json_, "the conversation");
  request["messages"].push_back({{"role", role}, {"content", content}});
  if (!reasoning.empty()) request["messages"].back()["reasoning_content"] = reasoning;
  json_ = dump_json(request);
  return *this;
}

}  // namespace kbit
