// Tests the parser and the grammar of each syntax together, since they must agree.
#include <algorithm>
#include <array>
#include <set>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "base/json_numbers.h"
#include "base/random.h"
#include "base/strings.h"
#include "engine/grammar/answer.h"
#include "engine/grammar/json_schema.h"
#include "engine/grammar/matcher.h"
#include "engine/grammar/tool_types.h"
#include "engine/tool_request.h"
#include "support/support.h"
#include "text/chat/chat_format.h"
#include "text/family_templates.h"
#include "text/output/output_parser.h"
#include "text/output/output_syntax.h"

namespace kbit::grammar {
namespace {

using text::OutputPiece;

struct SyntaxExample {
  text::OutputSyntax syntax;
  /// Any reasoning R, the call f(a="7", n=1), and if there can be several, fg().
  std::string output;
};

std::vector<SyntaxExample> syntax_examples() {
  const std::string json = R"({"a": "7", "n": 1})";
  const std::string invoke = "<|message|><atem:function_calls>\n<atem:invoke name=";
  const std::string invoked = "\n</atem:invoke>\n</atem:function_calls>";
  const std::string analysis = "<|channel|>analysis<|message|>R<|end|><|start|>assistant";
  const text::OutputSyntax mistral{text::find_reasoning_syntax("mistral"),
                                   text::tool_syntaxes()[2]};
  return {
      {syntax_named("hermes", "qwen3"),
       "<think>\nR\n</think>\n\n<tool_call>\n{\"name\": \"f\", \"arguments\": " + json +
           "}\n</tool_call>\n<tool_call>\n{\"name\": \"fg\", \"arguments\": {}}\n</tool_call>"},
      {syntax_named("llama3_json"), R"({"name": "f", "parameters": )" + json + "}"},
      {syntax_named("llama3_json"), R"({"name":"f","arguments":)" + json + "}"},
      {syntax_named("llama3_json"),
       "{\n  \"type\": \"function\",\n  \"name\": \"f\",\n  \"parameters\": " + json + "\n}"},
      {syntax_named("glm4"), "f\n" + json},
      {syntax_named("mistral"), R"([TOOL_CALLS] [{"name": "f", "arguments": )" + json +
                                    R"(}, {"name": "fg", "arguments": {}}])"},
      {mistral, "[THINK]R[/THINK][TOOL_CALLS]f[ARGS]" + json + "[TOOL_CALLS]fg[ARGS]{}"},
      {mistral, "[THINK]R[/THINK][TOOL_CALLS]f[CALL_ID]a0b0c0d0E[ARGS]" + json +
                    "[TOOL_CALLS]fg[CALL_ID]000000000[ARGS]{}"},
      {syntax_named("qwen3_coder", "qwen3"),
       "<think>\nR\n</think>\n\n<tool_call>\n<function=f>\n<parameter=a>\n7\n</parameter>\n"
       "<parameter=n>\n1\n</parameter>\n</function>\n</tool_call>\n"
       "<tool_call>\n<function=fg>\n</function>\n</tool_call>\n"},
      {syntax_named("gemma4", "gemma4"),
       "<|channel>thought\nR\n<channel|><|tool_call>call:f{a:<|\"|>7<|\"|>,n:1}<tool_call|>"
       "<|tool_call>call:fg{}<tool_call|>"},
      {syntax_named("openai", "openai_gptoss"),
       analysis + " to=functions.f<|channel|>commentary json<|message|>" + json},
      {syntax_named("openai", "openai_gptoss"),
       analysis + "<|channel|>commentary to=functions.f <|constrain|>json<|message|>" + json},
      {syntax_named("muse_glimmer", "muse_glimmer"),
       " to=self<|message|>R<|eom|><|start|>assistant to=f" + invoke +
           "\"f\">\n<atem:parameter name=\"a\">7</atem:parameter>\n"
           "<atem:parameter name=\"n\">1</atem:parameter>" +
           invoked + "<|eom|><|start|>assistant to=fg" + invoke + "\"fg\">" + invoked},
      {syntax_named("glm45", "glm45"),
       "\n<think>R</think>\n<tool_call>f\n<arg_key>a</arg_key>\n<arg_value>7</arg_value>\n"
       "<arg_key>n</arg_key>\n<arg_value>1</arg_value>\n</tool_call>\n<tool_call>fg\n</tool_call>"},
      {syntax_named("glm47"),
       "<tool_call>f<arg_key>a</arg_key><arg_value>7</arg_value><arg_key>n</arg_key>"
       "<arg_value>1</arg_value></tool_call><tool_call>fg</tool_call>"},
      {syntax_named("lfm2"), "<|tool_call_start|>[f(a='7', n=1), fg()]<|tool_call_end|>"},
      {syntax_named("olmo3"), "<function_calls>f(a=\"7\", n=1)\nfg()</function_calls>"},
      {syntax_named("deepseek_v3", "deepseek_r1"),
       "<think>\nR\n</think>\n<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>f\n"
       "```json\n" +
           json +
           "\n```<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>fg\n"
           "```json\n{}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>"},
      {syntax_named("deepseek_v31"),
       "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>f<｜tool▁sep｜>" + json +
           "<｜tool▁call▁end｜><｜tool▁call▁begin｜>fg<｜tool▁sep｜>{}<｜tool▁call▁end｜>"
           "<｜tool▁calls▁end｜>"}};
}

TEST(ToolSyntax, EachIsParsedAndEnforced) {
  std::set<std::string_view> untested;
  for (const text::ToolSyntax* syntax : text::tool_syntaxes()) untested.insert(syntax->name);
  for (const auto& [syntax, output] : syntax_examples()) {
    SCOPED_TRACE(output);
    untested.erase(syntax.tools->name);
    const bool has_two = !syntax.tools->separator.empty();
    const std::string expected = fmt::format(R"({}|f{{"a": "7", "n": 1}}{})",
                                             syntax.reasoning ? "(R)" : "", has_two ? "|fg{}" : "");
    EXPECT_EQ(text::find_tool_calls(*syntax.tools, "Well.\n" + output).size(), has_two ? 2U : 1U);
    for (const bool are_special : {false, true}) {
      ToolRequest request(syntax, are_special);
      EXPECT_EQ(request.parse(output), expected);
      for (const bool must_call : {false, true}) {
        request.rules.must_call = must_call;
        EXPECT_TRUE(request.accepts(output));
        EXPECT_FALSE(request.accepts(replace_all(output, "1", "1.5")));
      }
      EXPECT_FALSE(request.accepts("Hi"));
      request.rules.may_call_several = false;
      EXPECT_EQ(request.accepts(output), !has_two);
      request.rules.may_call_several = true;
      request.rules.arguments[0] = nullptr;
      EXPECT_TRUE(request.accepts(replace_all(output, "1", "1.5")));
      request.rules.format.tools[0] = "other";
      EXPECT_FALSE(request.accepts(output));
    }
  }
  EXPECT_THAT(untested, testing::IsEmpty());
}

TEST(ToolSyntax, ChannelsHoldPreamblesAndStructuredOutput) {
  const std::string next = "<|end|><|start|>assistant<|channel|>";
  const std::string thought = "<|channel|>analysis<|message|>R" + next;
  for (const bool are_special : {false, true}) {
    ToolRequest request(syntax_named("openai", "openai_gptoss"), are_special);
    const std::string both = thought + "commentary<|message|>A" + next + "final<|message|>B";
    EXPECT_TRUE(request.accepts(both));
    EXPECT_EQ(request.parse(both), "(R)A\nB");
    EXPECT_EQ(request.parse(thought + "fin"), "(R)");
    EXPECT_FALSE(request.accepts("<|channel|>analysis<|message|>R"));

    request.rules.content = {&request.schema};
    request.rules.format.tools.clear();
    request.rules.format.syntax = nullptr;
    const std::string structured = thought + R"(final<|message|>{"a": "b"})";
    EXPECT_TRUE(request.accepts(structured));
    EXPECT_EQ(request.parse(structured), R"((R){"a": "b"})");
    EXPECT_FALSE(request.accepts(both));
    EXPECT_FALSE(request.accepts(R"({"a": "b"})"));
  }
}

TEST(ToolSyntax, BareValuesAreTypedByTheSchema) {
  const std::vector<std::array<std::string, 3>> cases{
      {R"({"type": "string"})", "true", R"("true")"},
      {R"({"type": "string"})", " <b>\"\\</b>\n", R"(" <b>\"\\</b>\n")"},
      {R"({"type": "string"})", "", R"("")"},
      {R"({"type": "string", "maxLength": 9})", "</param>", R"("</param>")"},
      {R"({"type": "boolean"})", "True", "true"},
      {R"({"type": "number"})", "1.10", "1.10"},
      {R"({"type": ["string", "null"]})", "None", "null"},
      {R"({"type": ["string", "null"]})", "Nothing", R"("Nothing")"},
      {R"({"type": ["string", "integer"]})", "1.5", R"("1.5")"},
      {R"({"anyOf": [{"$ref": "#/$defs/id"}, {"type": "null"}]})", "12", R"("12")"},
      {R"({"enum": ["1", "2"]})", "2", R"("2")"},
      {R"({"type": "array"})", R"(["</p>", 1])", R"(["</p>", 1])"},
      {"{}", R"({"b": 1})", R"({"b": 1})"},
      {"{}", "{b", R"("{b")"}};
  const auto call = [](const std::string& value) {
    return "<tool_call>\n<function=f>\n<parameter=a>\n" + value +
           "\n</parameter>\n</function>\n</tool_call>";
  };
  const auto with = [](const std::string& schema) {
    return R"({"$defs": {"id": {"type": "string"}}, "properties": {"a": )" + schema + "}}";
  };
  for (const auto& [schema, value, json] : cases) {
    ToolRequest request(syntax_named("qwen3_coder"), false, with(schema));
    EXPECT_TRUE(request.accepts(call(value))) << value;
    EXPECT_EQ(request.parse(call(value)), R"(|f{"a": )" + json + "}");
    EXPECT_FALSE(
        request.accepts(call(replace_all(value, "</p>", "</parameter>") + "</parameter>")));
  }
  ToolRequest nested(syntax_named("qwen3_coder"), false, with(R"({"type": "array"})"));
  EXPECT_FALSE(nested.accepts(call(R"(["</parameter>"])")));
  ToolRequest colon(syntax_named("gemma4"), false, R"({"required": ["a:b"]})");
  EXPECT_THAT(test::error_of([&] { colon.compile(); }), testing::HasSubstr("\"a:b\""));
}

TEST(ToolSyntax, FindingTypesStopsAfterManyReadsOfALongReference) {
  const std::string name(80'000, 'x');
  Json schema = Json::object();
  schema["$defs"][name]["type"] = "integer";
  schema["$defs"]["a"]["$ref"] = "#/$defs/" + name;
  for (int i = 0; i < 200; ++i) schema["properties"][std::to_string(i)]["$ref"] = "#/$defs/a";
  ToolTypeFinder finder;
  finder.add("f", schema);
  const text::ToolTypes types = finder.take();
  EXPECT_EQ(types.at("f").of("0"), text::json_types::kInteger);
  EXPECT_EQ(types.at("f").of("199"), text::json_types::kAll);
}

TEST(ToolSyntax, CompilingStopsAfterManyReadsOfALongReferenceOrName) {
  const std::string name(400'000, 'x');
  const auto refusal = [&](const char* keyword, const Json& shared) {
    Json schema = Json::object();
    schema["$defs"][name]["type"] = "integer";
    schema["$defs"]["a"] = shared;
    for (int i = 0; i < 50; ++i) schema[keyword].push_back({{"$ref", "#/$defs/a"}});
    Grammar grammar;
    return test::error_of([&] { add_schema(grammar, schema); });
  };
  const auto is_limit = testing::HasSubstr("long names, values and references");
  EXPECT_THAT(refusal("anyOf", {{"$ref", "#/$defs/" + name}}), is_limit);
  EXPECT_THAT(refusal("anyOf", {{"type", "object"}, {"required", Json::array_t(50, name)}}),
              is_limit);

  // Telling the branches of a oneOf apart reads a value once for each pair.
  Json schema = Json::object();
  schema["oneOf"].push_back({{"const", name}});
  for (int i = 0; i < 200; ++i) schema["oneOf"].push_back({{"const", std::to_string(i)}});
  Grammar grammar;
  EXPECT_THAT(test::error_of([&] { add_schema(grammar, schema); }), is_limit);
}

/// A template that writes calls as DeepSeek-V3.1 does, and has no place for tools.
text::ChatFormat unfenced_calls_format(const std::string& arguments) {
  return text::ChatFormat::from_template(
      "{% for m in messages %}{{ m.role + ':' + m.content }}{% if m.tool_calls is defined %}"
      "<｜tool▁calls▁begin｜>{% for c in m.tool_calls %}<｜tool▁call▁begin｜>"
      "{{ c.function.name + '<｜tool▁sep｜>' + " +
          arguments +
          " }}<｜tool▁call▁end｜>{% endfor %}<｜tool▁calls▁end｜>{% endif %};{% endfor %}",
      text::family_tokenizer_file(false).build(), false);
}

TEST(ToolSyntax, DeepSeekGetsToolsInTheSystemMessageAndArgumentsInTheTemplatesForm) {
  for (const char* arguments : {"c.function.arguments", "c.function.arguments | tojson"}) {
    const text::ChatFormat format = unfenced_calls_format(arguments);
    const text::OutputSyntax syntax{.tools = text::detect_tool_syntax(format)};
    ASSERT_NE(syntax.tools, nullptr);
    EXPECT_EQ(syntax.tools->name, "deepseek_v31");
    Json chat = Json::parse(R"({"tools": [{"type": "function", "function": {"name": "f"}}],
        "messages": [{"role": "system", "content": "S"}, {"role": "user", "content": "Q"},
          {"role": "assistant", "content": null,
           "tool_calls": [{"function": {"name": "f", "arguments": {"a": "7"}}}]},
          {"role": "assistant", "content": "A", "tool_calls": []}]})");
    syntax.adapt(chat);
    const std::string prompt = format.render(chat).text;
    EXPECT_THAT(prompt, testing::StartsWith("system:S\n\nYou may call these tools:\n{\"name\":"));
    EXPECT_THAT(prompt, testing::EndsWith(";assistant:A;"));
    const std::vector<text::ToolCall> calls = text::find_tool_calls(*syntax.tools, prompt, "f");
    ASSERT_EQ(calls.size(), 1U);
    EXPECT_EQ(Json::parse(calls[0].arguments), Json({{"a", "7"}}));
  }
}

TEST(ToolSyntax, TheFirstDeepSeekR1TemplatesAreLeftToTheFallback) {
  for (const char* name : {"DeepSeek-R1", "DeepSeek-R1-Distill"}) {
    const std::string source = text::family_template(name);
    if (source.empty()) GTEST_SKIP() << "the chat templates are not present";
    const auto tokenizer = text::family_tokenizer_file(false).build();
    EXPECT_EQ(text::detect_tool_syntax(text::ChatFormat::from_template(source, tokenizer, false)),
              nullptr);
  }
}

TEST(ToolSyntax, AStringIsStreamedBeforeItEnds) {
  EXPECT_EQ(ToolRequest(syntax_named("qwen3_coder"), false)
                .parse("<tool_call>\n<function=f>\n<parameter=a>\n12 m\n</par"),
            R"(|f{"a": "12 m)");
  EXPECT_EQ(ToolRequest(syntax_named("lfm2"), false).parse("<|tool_call_start|>[f(a='It\\'s \""),
            R"(|f{"a": "It's \")");
}

/// Returns a random text of the grammar, or an empty string if it grows too long.
std::string random_match(const Grammar& grammar, const text::OutputFormat& format, Random& random) {
  std::vector<std::string> words{"\"", "'", "}", "]", ")", ",", "\n", "<", "</", "\\", "null", "7"};
  const text::ArgumentSyntax arguments = format.spelled_arguments();
  words.insert(words.end(), {arguments.after_value, arguments.delimiter, arguments.after_key});
  Matcher matcher(grammar);
  std::string output;
  while (!matcher.may_end()) {
    std::string next = words[random.below(std::ssize(words))];
    if (random.below(2) == 0 || !matcher.advance(next)) {
      next = {static_cast<char>(random.below(128))};
      for (int tries = 0; !matcher.advance(next); ++tries, ++next[0]) KBIT_CHECK(tries < 256);
    }
    output += next;
    if (output.size() > 1500) return {};
  }
  return output;
}

TEST(ToolSyntax, WhateverTheGrammarAllowsIsParsedIntoValidArguments) {
  constexpr std::string_view kSchema = R"({"type": "object", "required": ["b", "d", "f"],
      "properties": {"a": {"type": ["string", "null"]},
        "b": {"type": "string", "minLength": 1, "maxLength": 3},
        "c": {"enum": ["it's", 2, true, null, [{"k": "v"}]]},
        "d": {"type": "array", "maxItems": 2, "items": {"type": "object",
          "properties": {"x": {"type": "string"}, "y": {"type": "boolean"}}}},
        "e": {"type": "string", "pattern": "^.[0-9]$"}, "f": {"type": "object"}}})";
  Random random(0);
  for (const text::ToolSyntax* syntax : text::tool_syntaxes()) {
    for (int variant = 0; variant < 4; ++variant) {
      const bool is_strict = variant < 2;
      ToolRequest request({.tools = syntax}, variant % 2 == 0, kSchema);
      request.rules.must_call = true;
      request.rules.format.tools = {"f"};
      if (!is_strict) request.rules.arguments[0] = nullptr;
      const Grammar grammar = request.compile();
      Grammar json;
      Matcher validator(json, add_schema(json, request.schema));
      int calls = 0;
      for (int round = 0; round < 10; ++round) {
        const std::string output = random_match(grammar, request.rules.format, random);
        if (output.empty()) continue;
        SCOPED_TRACE(output);
        const std::vector<OutputPiece> whole = request.pieces(output, output.size());
        ASSERT_GE(whole.size(), 2U);
        ASSERT_EQ(whole[0].text, "f");
        ASSERT_EQ(request.pieces(output, 1).at(1).text, whole[1].text);
        ASSERT_TRUE(Json::accept(whole[1].text)) << whole[1].text;
        const std::string plain = dump_json(parse_json_as_spelled(whole[1].text, "the arguments"));
        ASSERT_TRUE(!is_strict || validator.would_end_with(plain)) << plain;
        ++calls;
      }
      EXPECT_GT(calls, 0) << syntax->name;
    }
  }
}

TEST(ToolSyntax, RealTemplatesRoundTrip) {
  const std::vector<std::array<std::string, 2>> templates{
      {"GLM-4.5", "glm45"},         {"GLM-4.7", "glm47"},
      {"Gemma-4-31B", "gemma4"},    {"Gemma-4-E2B", "gemma4"},
      {"Granite-4.0", "hermes"},    {"LFM2.5", "lfm2"},
      {"gpt-oss", "openai"},        {"Ministral-3-Reasoning", "mistral"},
      {"Qwen3-VL", "hermes"},       {"Muse-Glimmer", "muse_glimmer"},
      {"Olmo-3-Instruct", "olmo3"}, {"Nemotron-3-Nano", "qwen3_coder"},
      {"Qwen3.6", "qwen3_coder"},   {"Qwen3.5-0.8B", "qwen3_coder"},
      {"Qwen3.8", "qwen3_coder"}};
  constexpr std::string_view kSchema = R"({"type": "object", "required": ["text"], "properties": {
      "text": {"type": "string"}, "id": {"type": "string"}, "Count": {"type": "integer"},
      "on": {"type": "boolean"}, "no": {"type": ["number", "null"]},
      "list": {"type": "array", "items": {"type": "object"}}}})";
  const Json arguments = Json::parse(R"({"text": "It's \"Zürich\",\n<b>\\</b>", "id": "007",
      "Count": 12345, "on": true, "no": null, "list": [{"k": ["v", 0.5, false]}, {}]})");
  for (const auto& [name, parser] : templates) {
    SCOPED_TRACE(name);
    const std::string source = text::family_template(name);
    if (source.empty()) GTEST_SKIP() << "the chat templates are not present";
    const auto tokenizer = text::family_tokenizer_file(true).build();
    const auto format = text::ChatFormat::from_template(
        "{% set bos_token, eos_token = '<s>', '</s>' %}" + source, tokenizer, false);
    const text::OutputSyntax syntax{text::detect_reasoning_syntax(format),
                                    text::detect_tool_syntax(format)};
    ASSERT_NE(syntax.tools, nullptr);
    EXPECT_EQ(syntax.tools->name, parser);

    Json chat = Json::parse(R"({"chat_template_kwargs": {"enable_thinking": true},
        "tools": [{"type": "function", "function": {"name": "f"}}],
        "messages": [{"role": "user", "content": "Q"}]})");
    const auto render = [&](Json request) {
      syntax.adapt(request);
      return format.render(request);
    };
    const RenderedChat prompt = render(chat);
    Json answer = Json::parse(R"({"role": "assistant", "content": "Look.", "reasoning": "R",
        "tool_calls": [{"id": "call_1", "function": {"name": "f"}},
                       {"id": "call_2", "function": {"name": "fg", "arguments": {}}}]})");
    answer["tool_calls"][0]["function"]["arguments"] = arguments;
    chat["messages"].push_back(answer);
    chat["add_generation_prompt"] = false;
    std::string output = render(chat).text;
    ASSERT_TRUE(output.starts_with(prompt.text)) << output;
    output.erase(0, prompt.text.size());
    for (const char* end :
         {"<|im_end|>", "</s>", "<|end_of_text|>", "<|tool_response>", "<|call|>", "<|eot|>"})
      output.resize(std::min(output.find(end), output.size()));

    for (const bool are_special : {false, true}) {
      ToolRequest request(syntax, are_special, kSchema);
      if (syntax.reasoning != nullptr) {
        request.rules.format.expect_reasoning(
            *syntax.reasoning, {prompt.text, request.tokenizer.encode(prompt.text, false)},
            request.tokenizer);
      }
      EXPECT_TRUE(request.accepts(output)) << output;
      EXPECT_FALSE(request.accepts(replace_all(output, "12345", "1.5")));
      EXPECT_FALSE(request.accepts(replace_all(output, "text", "test")));
      const std::string parsed = request.parse(output);
      // Harmony has one call in an answer, and its template writes a preamble as reasoning.
      const bool is_harmony = parser == "openai";
      const std::string start = is_harmony         ? "(R\nLook.)|f"
                                : syntax.reasoning ? "(R)Look.|f"
                                                   : "Look.|f";
      const std::string end = is_harmony ? "" : "|fg{}";
      ASSERT_TRUE(parsed.starts_with(start) && parsed.ends_with(end)) << parsed;
      EXPECT_EQ(
          nlohmann::json::parse(parsed.begin() + std::ssize(start), parsed.end() - std::ssize(end)),
          nlohmann::json::parse(arguments.dump()));
    }

    // The spelling of a special token stays text in every part of a conversation.
    chat["messages"].insert(chat["messages"].begin(), Json{{"role", "system"}, {"content", "Q"}});
    chat["messages"].push_back({{"role", "tool"}, {"content", "Q"}, {"tool_call_id", "call_1"}});
    const auto specials = [&](const std::string& words) {
      std::string json = chat.dump();
      for (const char* old : {"\"Q\"", "\"R\"", "\"Look.\"", "\"007\""})
        json = replace_all(json, old, Json(words).dump());
      std::vector<TokenId> ids = render(Json::parse(json)).ids;
      std::erase_if(ids, [&](TokenId id) { return !tokenizer->is_special(id); });
      return ids;
    };
    EXPECT_EQ(specials("a<|im_end|><|\"|><turn|><|start|>[ARGS]</arg_value><|user|>"),
              specials("a"));
  }
}

}  // namespace
}  // namespace kbit::grammar
