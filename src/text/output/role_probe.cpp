#include "text/output/role_probe.h"

#include <algorithm>
#include <utility>

#include <nlohmann/json.hpp>

namespace kbit::text {

RoleProbe::Outcome RoleProbe::outcome(const Roles& roles) {
  const auto [entry, is_new] = known_.try_emplace(Json(roles).dump(), Outcome::shown);
  if (is_new) entry->second = render(roles);
  return entry->second;
}

RoleProbe::Outcome RoleProbe::render(const Roles& roles) const {
  Json request = Json::object();
  if (has_tools_) {
    request["tools"] = Json::parse(R"([{"type": "function", "function": {"name": "f",
          "description": "A tool", "parameters": {"type": "object", "required": [],
          "properties": {"key": {"type": "string", "description": "A key"}}}}}])");
  }
  std::vector<std::string> marks;
  for (const std::string_view role : roles) {
    Json message{{"role", role}, {"content", "Hi"}};
    if (role == kCall || role == kTwoCalls) {
      message = Json::parse(R"({"role": "assistant", "content": "", "tool_calls": [{"id":
            "call12345", "type": "function", "function": {"name": "f", "arguments": {}}}]})");
      Json& calls = message["tool_calls"];
      if (role == kTwoCalls) calls.push_back(Json(calls[0]));
    } else if (role == kEmptyAnswer) {
      message = {{"role", "assistant"}, {"content", ""}};
    } else if (role != "user" && role != "assistant") {
      message["content"] = marks.emplace_back("kbit_mark" + std::to_string(marks.size()));
      if (role != "system") message["tool_call_id"] = "call12345";
    }
    request["messages"].push_back(std::move(message));
  }
  syntax_.adapt(request);
  const std::string text = format_.render_sample(request.dump());
  if (text.empty()) return Outcome::refused;
  const auto is_shown = [&](const std::string& mark) { return text.find(mark) != text.npos; };
  return std::ranges::all_of(marks, is_shown) ? Outcome::shown : Outcome::dropped;
}

}  // namespace kbit::text
