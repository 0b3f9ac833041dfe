#include "train/data/fallback_template.h"

#include <algorithm>
#include <array>
#include <optional>
#include <string_view>
#include <utility>

#include "base/error.h"
#include "train/data/messages.h"

namespace kbit::train {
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

/// A template that uses no token that a base model has not seen. `start` and `end` must be set.
constexpr std::string_view kPlainTurns = R"({{- start }}
{%- for message in messages %}
  {{- message.role | capitalize }}: {{ message.content }}
  {{- end if message.role == 'assistant' else '' }}
  {{- '\n\n' if add_generation_prompt or not loop.last else '' }}
{%- endfor %}
{{- 'Assistant:' if add_generation_prompt else '' }}
)";

/// An adapter keeps the template that it was trained with, whose prelude may be an older one that
/// escapes nothing. Returns `source` with the current prelude, or nothing if it needs no change.
std::optional<std::string> with_current_prelude(std::string source) {
  const std::string_view first_line = kToolsAsText.substr(0, kToolsAsText.find('\n'));
  constexpr std::string_view kLastLine = "{%- set tools = none %}\n";
  static_assert(kToolsAsText.ends_with(kLastLine));
  const size_t begin = source.find(first_line);
  const size_t last = source.find(kLastLine, begin);
  if (last == std::string::npos || source.find(kToolsAsText) == begin) return {};
  return source.replace(begin, last + kLastLine.size() - begin, kToolsAsText);
}

std::string plain_template(const text::Tokenizer& tokenizer, const EndTokens& ends) {
  std::string start;
  for (const TokenId id : tokenizer.start_ids()) start += tokenizer.spelling(id);
  return fmt::format("{{%- set start, end = {}, {} %}}\n{}", Json(start).dump(),
                     Json(tokenizer.spelling(ends.default_id())).dump(), kPlainTurns);
}

/// Returns whether the rendered `request` shows all of its probe strings (mark_A to mark_E), or
/// nothing if the format rejects it.
std::optional<bool> renders_probes(const text::ChatFormat& format, const Json& request) {
  std::string text;
  try {
    text = format.render(request).text;
  } catch (const Error&) {
    return {};
  }
  const std::string given = request.dump();
  return std::ranges::all_of(std::string_view("ABCDE"), [&](char letter) {
    const std::string probe = std::string("mark_") + letter;
    return given.find(probe) == std::string::npos || text.find(probe) != std::string::npos;
  });
}

/// Whether the format renders tools, calls and results. If so, this sets the roles of results.
bool handles_tools(TrainingFormat& chosen, const ChatNeeds& needs, CompatVersion compat) {
  const text::ChatFormat& format = chosen.format;
  Json request = Json::parse(R"({
      "messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hi"}],
      "add_generation_prompt": false})");
  if (needs.tools) {
    request["tools"] = Json::parse(R"([{"type": "function", "function": {
        "name": "mark_A", "description": "A tool", "parameters": {"type": "object",
        "properties": {"key": {"type": "string", "description": "A key"}}, "required": []}}}])");
  }
  Json calling = request;
  calling["messages"][1] = Json::parse(R"({"role": "assistant", "content": "", "tool_calls": [
      {"id": "call12345", "type": "function",
       "function": {"name": "mark_B", "arguments": {"key": "mark_C"}}}]})");
  if (needs.calls) request = calling;
  if (renders_probes(format, request) != true) return false;
  const auto shows_result = [&](Json answered, const std::string& role) {
    answered["messages"].push_back(make_message(role, "mark_D"));
    answered["messages"].back()["tool_call_id"] = "call12345";
    return renders_probes(format, answered) == true;
  };
  for (const std::string& role : needs.result_roles) {
    // Clients send "tool", and many templates would print any other role as it is.
    const std::array<std::string, 3> names{"tool", role, "observation"};
    const auto* known = std::ranges::find_if(
        names, [&](const std::string& name) { return shows_result(request, name); });
    if (known == names.end()) return false;
    // A template that shows "tool" only after a call does not know the other role, but prints it.
    const bool is_invented = compat >= CompatVersion::v3 && shows_result(calling, "tool");
    chosen.result_roles[role] = is_invented ? "tool" : *known;
  }
  return true;
}

bool drops_system_text(const text::ChatFormat& format) {
  const Json chat = Json::array({make_message("system", "mark_E"), make_message("user", "Hi")});
  return renders_probes(format, chat) == false;
}

}  // namespace

void ChatNeeds::add(const ChatSample& chat) {
  tools = tools || chat.context.contains("tools");
  for (const Json& message : chat.messages) {
    system = system || message["role"] == "system";
    calls = calls || message.contains("tool_calls");
    if (is_result_role(message["role"])) result_roles.insert(message["role"].get<std::string>());
  }
}

void TrainingFormat::rename_roles(ChatSample& chat) const {
  for (Json& message : chat.messages) {
    const auto found = result_roles.find(message["role"].get_ref<const std::string&>());
    if (found != result_roles.end()) message["role"] = found->second;
  }
}

TrainingFormat choose_format(const ChatNeeds& needs, const ModelText& model, const EndTokens& ends,
                             CompatVersion compat) {
  const bool uses_tools = needs.tools || needs.calls || !needs.result_roles.empty();
  const std::string prelude(uses_tools ? kToolsAsText : "");
  if (!model.chat) {
    const std::string source = prelude + plain_template(*model.tokenizer, ends);
    return {text::ChatFormat::from_template(source, model.tokenizer, model.allow_special_tokens),
            source,
            {"the model has no chat template, so a plain one with \"User:\" and \"Assistant:\" is "
             "used, and saved with the adapter"}};
  }

  TrainingFormat chosen{*model.chat};
  if (const auto source = with_current_prelude(model.chat->template_source())) {
    chosen.fallback_template = *source;
    chosen.format = model.chat->with_template(*source);
  }
  if (uses_tools && !handles_tools(chosen, needs, compat)) {
    const std::string own = model.chat->template_source();
    const std::string conversion(model.chat->needs_parts() ? kTextAsParts : "");
    chosen.fallback_template =
        prelude + conversion + (own.empty() ? plain_template(*model.tokenizer, ends) : own);
    chosen.format = model.chat->with_template(chosen.fallback_template);
    chosen.notices.emplace_back(
        "the model's chat template has no place for the data's tools or tool calls, so it is "
        "replaced by one that has, which is saved with the adapter");
  }
  if (needs.system && drops_system_text(chosen.format)) {
    chosen.notices.emplace_back(
        compat < CompatVersion::v3
            ? "the chat template leaves out system messages, and so does this run"
            : "the chat template leaves out system messages, so their text joins the user's, in "
              "training as in serving");
  }
  return chosen;
}

}  // namespace kbit::train
