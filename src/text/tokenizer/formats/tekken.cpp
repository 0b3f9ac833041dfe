#include "text/tokenizer/formats/tekken.h"

#include <algorithm>
#include <array>
#include <optional>
#include <utility>
#include <vector>

#include "base/strings.h"
#include "text/tokenizer/byte_level.h"
#include "text/tokenizer/formats/byte_formats.h"
#include "text/tokenizer/formats/json_field.h"

namespace kbit::text {
namespace {

/// The special tokens of the early files, which list none.
constexpr auto kEarlyTekkenTokens = std::to_array<std::string_view>({"<unk>",
                                                                     "<s>",
                                                                     "</s>",
                                                                     "[INST]",
                                                                     "[/INST]",
                                                                     "[AVAILABLE_TOOLS]",
                                                                     "[/AVAILABLE_TOOLS]",
                                                                     "[TOOL_RESULTS]",
                                                                     "[/TOOL_RESULTS]",
                                                                     "[TOOL_CALLS]",
                                                                     "[IMG]",
                                                                     "<pad>",
                                                                     "[IMG_BREAK]",
                                                                     "[IMG_END]",
                                                                     "[PREFIX]",
                                                                     "[MIDDLE]",
                                                                     "[SUFFIX]",
                                                                     "[SYSTEM_PROMPT]",
                                                                     "[/SYSTEM_PROMPT]",
                                                                     "[TOOL_CONTENT]"});

/// `version` and `thought` are set before this. Version 3 has no tokens for a system prompt, and
/// puts it in the last question. The tools come before that question, or from version 13 on before
/// the first.
constexpr std::string_view kTekkenTemplate = R"(
{%- macro text_of(message) %}
  {%- if message.content is string %}
    {{- message.content.rstrip(' ') if message.role == 'assistant' else message.content }}
  {%- else %}
    {%- for part in message.content or [] %}
      {{- thought[0] + part.thinking + thought[1] if part.type == 'thinking' else part.text }}
    {%- endfor %}
  {%- endif %}
{%- endmacro %}
{%- macro arguments_of(call) %}
  {%- set arguments = call.function.arguments %}
  {{- arguments if arguments is string else arguments | tojson }}
{%- endmacro %}
{%- set chat = namespace(questions=[], system=[]) %}
{%- for message in messages %}
  {%- if message.role == 'user' %}
    {%- set chat.questions = chat.questions + [loop.index0] %}
  {%- elif message.role == 'system' %}
    {%- set chat.system = chat.system + [text_of(message)] %}
  {%- endif %}
{%- endfor %}
{{- bos_token }}
{%- for message in messages %}
  {%- if message.role in ['user', 'assistant'] and not loop.first
      and message.role == messages[loop.index0 - 1].role %}
    {{- raise_exception('Two ' + message.role + ' messages must not follow each other') }}
  {%- elif message.role == 'system' %}
    {%- if version >= 7 %}
      {{- '[SYSTEM_PROMPT]' + text_of(message) + '[/SYSTEM_PROMPT]' }}
    {%- endif %}
  {%- elif message.role == 'user' %}
    {%- if tools and loop.index0 == chat.questions[0 if version >= 13 else -1] %}
      {{- '[AVAILABLE_TOOLS][' }}
      {%- for tool in tools %}
        {%- set function = {'name': tool.function.name,
                            'description': tool.function.description or '',
                            'parameters': tool.function.parameters or {}} %}
        {{- {'type': 'function', 'function': function} | tojson }}{{ '' if loop.last else ', ' }}
      {%- endfor %}
      {{- '][/AVAILABLE_TOOLS]' }}
    {%- endif %}
    {%- set system = chat.system if version < 7 and loop.index0 == chat.questions[-1] else [] %}
    {{- '[INST]' + (system + [text_of(message)]) | join('\n\n') + '[/INST]' }}
  {%- elif message.role == 'assistant' %}
    {{- text_of(message) }}
    {%- for call in message.tool_calls or [] %}
      {%- if version >= 11 %}
        {{- '[TOOL_CALLS]' + call.function.name }}
        {{- '[CALL_ID]' + call.id if version < 13 and call.id else '' }}
        {{- '[ARGS]' + arguments_of(call) }}
      {%- else %}
        {{- '[TOOL_CALLS][' if loop.first else ', ' }}
        {{- '{"name": ' + call.function.name | tojson + ', "arguments": ' + arguments_of(call) }}
        {{- ', "id": ' + call.id | tojson if call.id else '' }}{{ '}]' if loop.last else '}' }}
      {%- endif %}
    {%- endfor %}
    {{- eos_token }}
  {%- elif message.role == 'tool' %}
    {%- set result = text_of(message) %}
    {{- '[TOOL_RESULTS]' }}
    {%- if version >= 13 %}
      {{- result }}
    {%- elif version >= 7 %}
      {{- message.tool_call_id + '[TOOL_CONTENT]' + result }}
    {%- else %}
      {%- set is_json = result[:1] + result[-1:] in ['{}', '[]'] or result.isdigit() %}
      {{- '{"content": ' + (result if is_json else result | tojson) }}
      {{- ', "call_id": ' + message.tool_call_id | tojson + '}' }}
    {%- endif %}
    {{- '[/TOOL_RESULTS]' }}
  {%- else %}
    {{- raise_exception('The roles are system, user, assistant and tool, not ' + message.role) }}
  {%- endif %}
{%- endfor %}
)";

TokenId read_token_count(const Field& count) {
  if (count.count() > Vocabulary::kMaxId) throw count.unsupported();
  return static_cast<TokenId>(count.count());
}

/// Returns the special tokens by id.
std::vector<std::string> read_tekken_special_tokens(const Field& root) {
  std::vector<std::string> tokens(read_token_count(root["config"]["default_num_special_tokens"]));
  for (size_t id = 0; id < tokens.size(); ++id) tokens[id] = fmt::format("<SPECIAL_{}>", id);
  const std::optional<Field> listed = root.find("special_tokens");
  if (!listed) {
    const size_t count = std::min(kEarlyTekkenTokens.size(), tokens.size());
    std::copy_n(kEarlyTekkenTokens.begin(), count, tokens.begin());
    return tokens;
  }
  for (const Field& item : listed->items()) {
    if (item["rank"].count() >= tokens.size())
      throw Field::malformed(item.path() + ".rank is not below default_num_special_tokens");
    tokens[item["rank"].count()] = item["token_str"].string();
  }
  return tokens;
}

}  // namespace

Pipeline read_tekken(std::string_view json) {
  dom::parser parser;
  const Field root = parse_root(parser, json);
  const std::vector<std::string> special = read_tekken_special_tokens(root);
  const TokenId size = read_token_count(root["config"]["default_vocab_size"]);
  const auto first = static_cast<TokenId>(special.size());

  // The file has more tokens than the model uses.
  Vocabulary vocabulary(size);
  TokenId id = first;
  for (const dom::element item : root["vocab"].array()) {
    if (id >= size) break;
    std::string_view encoded;
    const bool is_text = item["token_bytes"].get(encoded) == simdjson::SUCCESS;
    const std::string bytes = is_text ? decode_base64(encoded).value_or("") : "";
    if (bytes.empty() || !vocabulary.add(to_byte_level(bytes), id)) {
      throw Field::malformed(
          fmt::format("vocab[{}].token_bytes is not a new token in base64", id - first));
    }
    ++id;
  }
  if (id != size) throw Field::malformed("vocab does not have config.default_vocab_size tokens");

  Pipeline pipeline =
      byte_level_pipeline(tiktoken_bpe(std::move(vocabulary)), root["config"]["pattern"].string());
  for (id = 0; id < first; ++id) {
    if (special[id].empty() || pipeline.added_tokens.id_of(special[id]))
      throw Field::malformed(fmt::format("special token {} is empty or repeated", id));
    pipeline.added_tokens.put({.content = special[id], .special = true}, id);
  }
  return pipeline;
}

std::string tekken_chat_template(std::string_view json) {
  dom::parser parser;
  const Field root = parse_root(parser, json);
  const std::string version = root["config"]["version"].string();
  if (version != "v3" && version != "v7" && version != "v11" && version != "v13") return {};
  const bool reasons = std::ranges::count(read_tekken_special_tokens(root), "[THINK]") > 0;
  return fmt::format("{{%- set version = {} %}}\n{{%- set thought = {} %}}{}", version.substr(1),
                     reasons ? "['[THINK]', '[/THINK]']" : "['', '']", kTekkenTemplate);
}

}  // namespace kbit::text
