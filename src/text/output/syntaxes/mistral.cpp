// Mistral 7B and Nemo:     [TOOL_CALLS][{"name": "f", "arguments": {...}}]
// Mistral Small 3.2:       [TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{...}
// Ministral 3, Devstral:   [THINK]reasoning[/THINK][TOOL_CALLS]f[ARGS]{...}
#include <algorithm>
#include <cctype>
#include <cstdint>
#include <string>
#include <utility>

#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include "base/random.h"
#include "text/output/history.h"
#include "text/output/reasoning_syntax.h"
#include "text/output/tool_syntax.h"

namespace kbit::text {
namespace {

/// Replaces an id that the templates would refuse, such as another server's, by its hash.
void shorten_call_id(Json& object, const char* key) {
  const std::string id = string_member(object, key);
  const auto is_plain = [](unsigned char byte) { return std::isalnum(byte) != 0; };
  if (id.empty() || (id.size() == kShortCallIdLength && std::ranges::all_of(id, is_plain))) return;
  std::uint64_t hash = 0;
  for (const unsigned char byte : id) hash = mix_bits(hash + byte);
  object[key] = fmt::format("{:016x}", hash).substr(0, kShortCallIdLength);
}

void shorten_call_ids(Json& request) {
  for (Json& message : request["messages"]) {
    shorten_call_id(message, "tool_call_id");
    if (!has_list(message, "tool_calls")) continue;
    for (Json& call : message["tool_calls"]) shorten_call_id(call, "id");
  }
}

/// The templates take reasoning only as a part of the content.
void move_reasoning_into_content(Json& request) {
  for (Json& message : request["messages"]) {
    if (message["role"] != "assistant" || has_list(message, "content")) continue;
    const std::string reasoning = take_reasoning(message);
    if (reasoning.empty()) continue;
    Json parts = Json::array({Json{{"type", "thinking"}, {"thinking", reasoning}},
                              Json{{"type", "text"}, {"text", string_member(message, "content")}}});
    message["content"] = std::move(parts);
  }
}

}  // namespace

extern const ToolSyntax kMistralListCalls{
    .name = "mistral",
    .opener = "[TOOL_CALLS]",
    .bracket = "~[",
    .heads = {R"({"name": "$NAME", "arguments": )"},
    .tail = "}",
    .separator = ", ",
    .closer = "]",
    .has_short_ids = true,
    .variants = {.heads = {R"(~{~"name"~:~"$NAME"~,~"arguments"~:~)"},
                 .tails = {"~}~", R"(~,~"id"~:~"$ID"~}~)"},
                 .separators = {","}},
    .adapt = shorten_call_ids};

extern const ToolSyntax kMistralCalls{
    .name = "mistral",
    .opener = "[TOOL_CALLS]",
    .heads = {"$NAME[ARGS]", "$NAME[CALL_ID]$ID[ARGS]"},
    .separator = "[TOOL_CALLS]",
    .has_short_ids = true,
    .variants = {.heads = {"$NAME"}, .ends_reasoning = true, .text_may_follow = true},
    .adapt = shorten_call_ids};

extern const ReasoningSyntax kMistralThoughts{.names = {"mistral"},
                                              .signatures = {"[THINK]"},
                                              .opener = "[THINK]",
                                              .closer = "[/THINK]",
                                              .adapt = move_reasoning_into_content};

}  // namespace kbit::text
