#include "text/output/history_repair.h"

#include <algorithm>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/json_numbers.h"
#include "base/strings.h"
#include "text/output/history.h"
#include "text/output/message_placement.h"
#include "text/output/role_probe.h"

namespace kbit::text {
namespace {

/// Parses arguments that are given as text, as OpenAI's clients give them.
Json arguments_as_object(Json given) {
  if (given.is_object()) return given;
  if (given.is_null()) return Json::object();
  if (!given.is_string()) return invalid_arguments(dump_json(given));
  const auto& text = given.get_ref<const std::string&>();
  if (trim(text).empty()) return Json::object();
  try {
    if (Json parsed = parse_json_as_spelled(text, "the arguments"); parsed.is_object())
      return parsed;
  } catch (const Error&) {
    // The text is kept below.
  }
  return invalid_arguments(text);
}

void complete_answer(Json& answer) {
  if (answer["content"].is_null()) answer["content"] = "";
  if (!has_list(answer, "tool_calls")) {
    answer.erase("tool_calls");
    return;
  }
  for (Json& call : answer["tool_calls"]) {
    if (!call.contains("function") || !call["function"].is_object()) continue;
    Json& arguments = call["function"]["arguments"];
    arguments = arguments_as_object(std::move(arguments));
  }
}

/// A call without an id takes that of a result which names no other call, or else a new one. A
/// result without an id answers the first call that no other result names.
void complete_call_ids(Json::array_t& messages) {
  size_t invented = 0;
  for (auto answer = messages.begin(); answer != messages.end(); ++answer) {
    if ((*answer)["role"] != "assistant" || !has_list(*answer, "tool_calls")) continue;
    Json& calls = (*answer)["tool_calls"];
    const auto end = std::find_if_not(answer + 1, messages.end(), is_result_message);
    std::set<std::string> called;
    std::set<std::string> answered;
    std::vector<std::string> spare;
    for (const Json& call : calls) called.insert(string_member(call, "id"));
    for (auto result = answer + 1; result != end; ++result) {
      std::string id = string_member(*result, "tool_call_id");
      if (!id.empty() && answered.insert(id).second && !called.contains(id))
        spare.push_back(std::move(id));
    }
    const auto lacks_id = [](const Json& one) {
      return string_member(one, "tool_call_id").empty();
    };
    auto next_spare = spare.begin();
    auto result = answer + 1;
    for (Json& call : calls) {
      if (string_member(call, "id").empty())
        call["id"] =
            next_spare != spare.end() ? *next_spare++ : fmt::format("call{:05}", invented++);
      if (answered.contains(string_member(call, "id"))) continue;
      result = std::find_if(result, end, lacks_id);
      if (result != end) (*result)["tool_call_id"] = call["id"];
    }
  }
}

void split_refused_parallel_calls(Json& messages, RoleProbe& probe) {
  const auto has_several = [](const Json& message) {
    return has_list(message, "tool_calls") && message["tool_calls"].size() > 1;
  };
  if (std::any_of(messages.begin(), messages.end(), has_several) &&
      probe.refuses({"user", RoleProbe::kTwoCalls}))
    pair_calls_with_results(messages);
}

/// Whether the format refuses `later` right after `earlier`, and the two can be one message.
bool must_join(const Json& earlier, const Json& later, RoleProbe& probe) {
  if (earlier["role"] != later["role"] || has_list(earlier, "tool_calls")) return false;
  if (later["role"] == "user") return probe.refuses({"user", "user"});
  if (later["role"] != "assistant") return false;
  return has_list(later, "tool_calls")
             ? probe.refuses({"user", "assistant", RoleProbe::kCall, "tool", "assistant"})
             : probe.refuses({"user", "assistant", "assistant"});
}

/// Whether the format refuses a message of the user's right after `earlier`, a call or a result.
bool awaits_answer(const Json& earlier, RoleProbe& probe) {
  if (is_result_message(earlier)) return probe.refuses({"user", RoleProbe::kCall, "tool", "user"});
  return has_list(earlier, "tool_calls") && probe.refuses({"user", RoleProbe::kCall, "user"});
}

/// The templates of Gemma and Mistral need turns to alternate, and Mistral's count neither a call
/// nor its result as a turn. An agent breaks that rule whenever its user interrupts it.
void alternate_turns(Json::array_t& messages, RoleProbe& probe) {
  for (Json& message : std::exchange(messages, {})) {
    if (!messages.empty() && must_join(messages.back(), message, probe)) {
      Json& earlier = messages.back();
      append_paragraph(earlier["content"], message["content"]);
      message.erase("content");
      earlier.update(message);
      continue;
    }
    if (!messages.empty() && message["role"] == "user" && awaits_answer(messages.back(), probe))
      messages.push_back({{"role", "assistant"}, {"content", ""}});
    messages.push_back(std::move(message));
  }
}

/// An answer is empty if the token limit ended it during its reasoning, for example.
void fill_refused_empty_answers(Json& messages, RoleProbe& probe) {
  for (Json& message : messages) {
    const bool is_empty = message["role"] == "assistant" && message["content"] == Json("") &&
                          !has_list(message, "tool_calls");
    if (is_empty && probe.refuses({"user", RoleProbe::kEmptyAnswer, "user"}))
      message["content"] = " ";
  }
}

bool refuses_tool(std::string_view function, const ChatFormat& format, const OutputSyntax& syntax) {
  Json sample = Json::parse(R"({"messages": [{"role": "user", "content": "Hi"}],
      "tools": [{"type": "function"}]})");
  sample["tools"][0]["function"] = Json::parse(function);
  syntax.adapt(sample);
  return format.render_sample(sample.dump()).empty();
}

/// Hermes 3's template fails on a tool that lacks a member, and recurses without end on a list of
/// types that holds "null". It can print the equivalent `anyOf`.
void rewrite_refused_tools(Json& request, const ChatFormat& format, const OutputSyntax& syntax) {
  constexpr std::string_view kNullable = R"({"name": "f", "description": "A tool", "parameters": {
      "type": "object", "properties": {"key": {"type": ["string", "null"], "description": "A"}}}})";
  bool lacks_member = false;
  std::vector<Json*> unions;
  for (Json& tool : request["tools"]) {
    if (!tool.contains("function")) continue;
    Json& function = tool["function"];
    lacks_member =
        lacks_member || !function.contains("description") || !function.contains("parameters");
    if (!function.contains("parameters") || !function["parameters"].contains("properties"))
      continue;
    for (Json& property : function["parameters"]["properties"]) {
      if (has_list(property, "type") && !property.contains("anyOf")) unions.push_back(&property);
    }
  }
  if (!unions.empty() && refuses_tool(kNullable, format, syntax)) {
    for (Json* property : unions) {
      Json types = std::move((*property)["type"]);
      property->erase("type");
      for (Json& type : types)
        (*property)["anyOf"].push_back(Json::object({{"type", std::move(type)}}));
    }
  }
  if (lacks_member && refuses_tool(R"({"name": "f"})", format, syntax)) complete_tools(request);
}

}  // namespace

bool uses_tools(const Json& request) {
  const Json& messages = request["messages"];
  return has_list(request, "tools") ||
         std::any_of(messages.begin(), messages.end(), [](const Json& message) {
           return has_list(message, "tool_calls") || string_member(message, "role") == "tool";
         });
}

void prepare_conversation(Json& request, const ChatFormat& format, const OutputSyntax& syntax) {
  const bool has_tools = has_list(request, "tools");
  if (has_tools) rewrite_refused_tools(request, format, syntax);
  Json& messages = request["messages"];
  for (Json& message : messages) {
    if (message["role"] == "assistant") complete_answer(message);
  }
  complete_call_ids(messages.get_ref<Json::array_t&>());
  // Errors name a message by its index, so nothing has been added or joined before this.
  place_messages(messages, format, syntax, has_tools);
  RoleProbe probe(format, syntax, has_tools);
  split_refused_parallel_calls(messages, probe);
  alternate_turns(messages.get_ref<Json::array_t&>(), probe);
  fill_refused_empty_answers(messages, probe);
  keep_system_text(messages, probe);
  syntax.adapt(request);
}

}  // namespace kbit::text
