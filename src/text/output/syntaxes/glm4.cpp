// GLM-4 and GLM-4-0414: f\n{...}
// The templates know no `tool_calls`. A call is a turn whose metadata is the tool's name.
#include <string>
#include <string_view>
#include <utility>

#include <nlohmann/json.hpp>

#include "base/json_numbers.h"
#include "text/chat/chat_format.h"
#include "text/output/history.h"
#include "text/output/tool_syntax.h"

namespace kbit::text {
namespace {

bool sample_shows(const ChatFormat& format, std::string_view text, std::string_view conversation) {
  return format.render_sample(conversation).find(text) != std::string::npos;
}

/// The first GLM-4 takes tools as a member of a system message.
bool lists_tools_in_message(const ChatFormat& format) {
  return sample_shows(format, "## mark", R"([{"role": "system", "content": "", "tools": [
      {"type": "function", "function": {"name": "mark"}}]}, {"role": "user", "content": "Hi"}])");
}

/// Later releases take tools as a variable.
bool lists_tools_for_metadata_calls(const ChatFormat& format) {
  return sample_shows(format, "## mark", R"({"messages": [{"role": "user", "content": "Hi"}],
             "tools": [{"type": "function", "function": {"name": "mark"}}]})") &&
         sample_shows(format, "<|assistant|>mark", R"([{"role": "user", "content": "Hi"},
             {"role": "assistant", "metadata": "mark", "content": "{}"}])") &&
         !lists_tools_in_message(format);
}

Json turn_for_call(const Json& call) {
  const Json& function = call.contains("function") ? call["function"] : call;
  const Json arguments = function.contains("arguments") ? function["arguments"] : Json::object();
  return {{"role", "assistant"},
          {"content", arguments.is_string() ? arguments : Json(dump_json(arguments))},
          {"metadata", string_member(function, "name")}};
}

void write_calls_as_turns(Json& request) {
  Json& turns = request["messages"];
  for (Json& message : std::exchange(turns, Json::array())) {
    if (message["role"] == "tool") {
      turns.push_back(Json{{"role", "observation"}, {"content", message["content"]}});
    } else if (!has_list(message, "tool_calls")) {
      turns.push_back(std::move(message));
    } else {
      const std::string content = string_member(message, "content");
      if (!content.empty()) turns.push_back(Json{{"role", "assistant"}, {"content", content}});
      for (const Json& call : message["tool_calls"]) turns.push_back(turn_for_call(call));
    }
  }
}

void write_tools_and_calls_as_turns(Json& request) {
  write_calls_as_turns(request);
  if (!has_list(request, "tools")) return;
  Json system{{"role", "system"}, {"content", ""}, {"tools", std::move(request["tools"])}};
  request.erase("tools");
  Json& turns = request["messages"];
  turns.insert(turns.begin(), system);
}

}  // namespace

extern const ToolSyntax kGlm4Calls{.name = "glm4",
                                   .heads = {"$NAME\n"},
                                   .detect = lists_tools_for_metadata_calls,
                                   .adapt = write_calls_as_turns};

extern const ToolSyntax kFirstGlm4Calls{.name = "glm4",
                                        .heads = {"$NAME\n"},
                                        .detect = lists_tools_in_message,
                                        .adapt = write_tools_and_calls_as_turns};

}  // namespace kbit::text
