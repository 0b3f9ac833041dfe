#include "text/chat/tool_fallback.h"

#include <algorithm>

#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include "base/error.h"

namespace kbit::text {
namespace {

/// A prelude for any template, which leaves a conversation without tools unchanged. Text inside one
/// of its tags cannot close the tag: `</` becomes `<\/`, which means the same in JSON.
constexpr std::string_view kToolsAsText =
    R"({#- Writes tools, their calls and their results into the text of messages. -#}
{%- set as_text = namespace(tools=tools, messages=[], content='', results=[]) %}
{%- for message in messages %}
  {%- set as_text.content = message.content or '' %}
  {%- if loop.first and as_text.tools %}
    {%- set listed = 'You may call these tools:\n<tools>\n'
        ~ (as_text.tools | map('tojson') | join('\n')).replace('</tools>', '<\\/tools>')
        ~ '\n</tools>\nTo call one, write:\n<tool_call>\n'
        ~ '{"name": <its name>, "arguments": <a JSON object>}\n</tool_call>' %}
    {%- set as_text.content = as_text.content ~ '\n\n' ~ listed if message.role == 'system'
        else listed ~ '\n\n' ~ as_text.content %}
  {%- endif %}
  {%- for item in message.tool_calls or [] %}
    {%- set called = item.function or item %}
    {%- set written = called.arguments if called.arguments is string else called.arguments | tojson %}
    {%- set as_text.content = as_text.content ~ ('\n' if as_text.content else '')
        ~ '<tool_call>\n{"name": ' ~ (called.name | tojson) ~ ', "arguments": '
        ~ written.replace('</tool_', '<\\/tool_')
        ~ '}\n</tool_call>' %}
  {%- endfor %}
  {%- if message.role in ['tool', 'observation', 'ipython'] %}
    {%- set as_text.results = as_text.results
        + ['<tool_response>\n' ~ (as_text.content | string).replace('</tool_', '<\\/tool_')
            ~ '\n</tool_response>'] %}
    {%- if loop.last or loop.nextitem.role != message.role %}
      {%- set as_text.messages = as_text.messages
          + [{'role': 'user', 'content': as_text.results | join('\n')}] %}
      {%- set as_text.results = [] %}
    {%- endif %}
  {%- elif message.tool_calls or (loop.first and as_text.tools) %}
    {%- set as_text.messages = as_text.messages
        + [{'role': message.role, 'content': as_text.content}] %}
  {%- else %}
    {%- set as_text.messages = as_text.messages + [message] %}
  {%- endif %}
{%- endfor %}
{%- set messages = as_text.messages %}
{%- set tools = none %}
)";

/// Follows that prelude, which writes strings, if the template reads only lists of parts.
constexpr std::string_view kTextAsParts =
    "{%- set as_parts = namespace(messages=[]) %}{%- for message in messages %}"
    "{%- set as_parts.messages = as_parts.messages + [dict(message, content=[{'type': 'text', "
    "'text': message.content}]) if message.content is string else message] %}{%- endfor %}"
    "{%- set messages = as_parts.messages %}";

constexpr std::string_view kPreludeStart = kToolsAsText.substr(0, kToolsAsText.find('\n'));

}  // namespace

std::string with_tool_prelude(std::string_view source, bool needs_parts) {
  return fmt::format("{}{}{}", kToolsAsText, needs_parts ? kTextAsParts : "", source);
}

std::string with_call_prelude(std::string_view source, bool needs_parts) {
  constexpr std::string_view kHide = "{%- set own_tools = tools %}{%- set tools = none %}";
  constexpr std::string_view kRestore = "{%- set tools = own_tools %}";
  return fmt::format("{}{}", kHide,
                     with_tool_prelude(fmt::format("{}{}", kRestore, source), needs_parts));
}

bool has_tool_prelude(std::string_view source) {
  return source.find(kPreludeStart) != std::string_view::npos;
}

std::optional<std::string> with_current_prelude(std::string source) {
  constexpr std::string_view kLastLine = "{%- set tools = none %}\n";
  static_assert(kToolsAsText.ends_with(kLastLine));
  const size_t begin = source.find(kPreludeStart);
  const size_t last = source.find(kLastLine, begin);
  if (last == std::string::npos || source.find(kToolsAsText) == begin) return {};
  return source.replace(begin, last + kLastLine.size() - begin, kToolsAsText);
}

Json tool_probe(bool lists_tool, bool has_call) {
  Json request = Json::parse(R"({
      "messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hi"}],
      "add_generation_prompt": false})");
  if (lists_tool) {
    request["tools"] = Json::parse(R"([{"type": "function", "function": {
        "name": "mark_A", "description": "A tool", "parameters": {"type": "object",
        "properties": {"key": {"type": "string", "description": "A key"}}, "required": []}}}])");
  }
  if (has_call) {
    request["messages"][1] = Json::parse(R"({"role": "assistant", "content": "", "tool_calls": [
        {"id": "call12345", "type": "function",
         "function": {"name": "mark_B", "arguments": {"key": "mark_C"}}}]})");
  }
  return request;
}

Json with_probe_result(Json request, const std::string& role) {
  request["messages"].push_back(
      {{"role", role}, {"content", "mark_D"}, {"tool_call_id", "call12345"}});
  return request;
}

std::optional<bool> renders_probes(const ChatFormat& format, const Json& request) {
  std::string text;
  try {
    text = format.render(request).text;
  } catch (const Error&) {
    return {};
  }
  const std::string given = request.dump();
  return std::ranges::all_of(std::string_view("ABCD"), [&](char letter) {
    const std::string probe = std::string("mark_") + letter;
    return given.find(probe) == std::string::npos || text.find(probe) != std::string::npos;
  });
}

}  // namespace kbit::text
