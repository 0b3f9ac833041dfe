#include "text/output/message_placement.h"

#include <algorithm>
#include <cstddef>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "text/output/history.h"
#include "text/output/role_probe.h"

namespace kbit::text {
namespace {

bool is_system_message(const Json& message) {
  return message["role"] == "system";
}

void require_results_shown(const Json& messages, RoleProbe& probe) {
  RoleProbe::Roles before{"user"};
  for (size_t i = 0; i < messages.size(); ++i) {
    const Json& message = messages[i];
    if (!is_result_message(message)) {
      before.resize(1);
      if (message["role"] != "assistant") continue;
      const bool awaits = has_list(message, "tool_calls") && !has_list(message, "tool_responses");
      before.push_back(awaits ? RoleProbe::kCall : std::string_view("assistant"));
      continue;
    }
    const std::string role = string_member(message, "role");
    RoleProbe::Roles roles = before;
    roles.emplace_back(role);
    if (probe.outcome(roles) != RoleProbe::Outcome::dropped) continue;
    if (probe.outcome({"user", RoleProbe::kCall, role}) == RoleProbe::Outcome::shown) {
      throw error(
          "messages[{}] is a tool result that follows no tool_calls, so the chat template "
          "would drop it",
          i)
          .cure("put it after an assistant message with tool_calls, or make it a user message");
    }
    throw error("messages[{}] has the role '{}', which the chat template would drop", i, role)
        .cure("make it a user message, or give another template with --chat-template FILE");
  }
}

/// Most templates show no ids, so only its position tells which call a result belongs to. Results
/// keep their order unless the id of each names exactly one call.
void sort_results_by_call(Json::array_t& messages) {
  for (auto answer = messages.begin(); answer != messages.end(); ++answer) {
    if (!has_list(*answer, "tool_calls")) continue;
    const Json& calls = answer->at("tool_calls");
    std::map<std::string, size_t> positions;
    for (size_t i = 0; i < calls.size(); ++i) {
      if (calls[i].contains("id")) positions.emplace(calls[i]["id"].dump(), i);
    }
    const auto id_of = [](const Json& result) {
      return result.contains("tool_call_id") ? result["tool_call_id"].dump() : std::string();
    };
    const auto has_call = [&](const Json& result) { return positions.contains(id_of(result)); };
    const auto end = std::find_if_not(answer + 1, messages.end(), is_result_message);
    if (positions.size() != calls.size() || !std::all_of(answer + 1, end, has_call)) continue;
    std::multimap<size_t, Json> sorted;
    for (auto result = answer + 1; result != end; ++result) {
      const size_t position = positions.at(id_of(*result));
      sorted.emplace(position, std::move(*result));
    }
    auto place = answer;
    for (auto& [position, result] : sorted) *++place = std::move(result);
  }
}

void join_leading_system_messages(Json::array_t& messages, RoleProbe& probe) {
  const auto end = std::ranges::find_if_not(messages, is_system_message);
  if (end - messages.begin() < 2 ||
      probe.outcome({"system", "system", "user"}) == RoleProbe::Outcome::shown)
    return;
  for (auto later = messages.begin() + 1; later != end; ++later)
    append_paragraph(messages[0]["content"], later->at("content"));
  messages.erase(messages.begin() + 1, end);
}

/// The text joins a neighbouring message of the user's, since many templates need roles to
/// alternate. A leading system message that the format refuses is left to `keep_system_text`.
void move_system_text_to_user(Json::array_t& messages, RoleProbe& probe) {
  bool is_leading = true;
  bool follows_moved = false;
  for (Json& message : std::exchange(messages, {})) {
    is_leading = is_leading && is_system_message(message);
    const bool moves =
        is_system_message(message) &&
        (is_leading ? probe.outcome({"system", "user"}) == RoleProbe::Outcome::dropped
                    : probe.outcome({"system", "user", "assistant", "system", "user"}) !=
                          RoleProbe::Outcome::shown);
    if (moves) message["role"] = "user";
    if ((moves || follows_moved) && message["role"] == "user" && !messages.empty() &&
        messages.back()["role"] == "user") {
      append_paragraph(messages.back()["content"], message["content"]);
    } else {
      messages.push_back(std::move(message));
    }
    follows_moved = moves;
  }
}

/// The templates of Gemma 2 and Mistral 7B v0.2 know no system role.
void keep_refused_system_text(Json::array_t& messages) {
  messages[0]["role"] = "user";
  if (messages.size() == 1 || messages[1]["role"] != "user") return;
  append_paragraph(messages[0]["content"], messages[1]["content"]);
  messages[1]["content"] = std::move(messages[0]["content"]);
  messages.erase(messages.begin());
}

/// Mistral Nemo's template writes the system message before the user's last one, but only if that
/// ends the conversation. Joining the two keeps the text in that place during the rest of the turn.
void keep_dropped_system_text(Json::array_t& messages, RoleProbe& probe) {
  const auto is_user = [](const Json& message) { return message["role"] == "user"; };
  const auto question = std::find_if(messages.rbegin(), messages.rend(), is_user);
  if (question == messages.rbegin() || question == messages.rend()) return;
  const std::string last_role = string_member(messages.back(), "role");
  RoleProbe::Roles roles{"system", "user"};
  if (is_result_message(messages.back())) roles.push_back(RoleProbe::kCall);
  roles.emplace_back(last_role);
  if (probe.outcome(roles) != RoleProbe::Outcome::dropped) return;
  Json content = "";
  auto end = messages.begin();
  for (; (*end)["role"] == "system"; ++end) append_paragraph(content, (*end)["content"]);
  append_paragraph(content, (*question)["content"]);
  (*question)["content"] = std::move(content);
  messages.erase(messages.begin(), end);
}

}  // namespace

void place_messages(Json& messages, const ChatFormat& format, const OutputSyntax& syntax,
                    bool has_tools) {
  for (Json& message : messages) {
    if (message["role"] == "developer") message["role"] = "system";
  }
  RoleProbe probe(format, syntax, has_tools);
  require_results_shown(messages, probe);
  auto& list = messages.get_ref<Json::array_t&>();
  sort_results_by_call(list);
  join_leading_system_messages(list, probe);
  move_system_text_to_user(list, probe);
}

void keep_system_text(Json& messages, RoleProbe& probe) {
  auto& list = messages.get_ref<Json::array_t&>();
  if (list.empty() || !is_system_message(list[0])) return;
  if (probe.refuses_system_role()) {
    keep_refused_system_text(list);
  } else {
    keep_dropped_system_text(list, probe);
  }
}

}  // namespace kbit::text
