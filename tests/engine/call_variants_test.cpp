// The spellings and places of calls that vLLM's parsers read, besides the chat templates' own.
#include <string>
#include <utility>
#include <vector>

#include "base/strings.h"
#include "engine/tool_request.h"
#include "support/support.h"
#include "text/output/late_name.h"

namespace kbit::grammar {
namespace {

/// In both texts, @ stands for the arguments {"a": "7"}.
struct CallVariant {
  text::OutputSyntax syntax;
  std::string output;
  std::string parsed;
};

std::vector<CallVariant> call_variants() {
  const text::OutputSyntax hermes = syntax_named("hermes", "qwen3");
  const text::OutputSyntax llama = syntax_named("llama3_json");
  const text::OutputSyntax coder = syntax_named("qwen3_coder", "qwen3");
  const text::OutputSyntax harmony = syntax_named("openai", "openai_gptoss");
  const text::OutputSyntax mistral{text::find_reasoning_syntax("mistral"),
                                   text::tool_syntaxes()[2]};
  const std::string tagged = "<tool_call>\n{\"name\": \"f\", \"arguments\": @}\n</tool_call>";
  const std::string object = R"({"name": "f", "parameters": @})";
  const std::string function = "<function=f>\n<parameter=a>\n7\n</parameter>\n</function>";
  const std::string gemma = "f{a:<|\"|>7<|\"|>}<tool_call|>";
  const std::string glm = "<tool_call>f<arg_key>a</arg_key><arg_value>7</arg_value>";
  const std::string deepseek = "<｜tool▁call▁begin｜>f<｜tool▁sep｜>@<｜tool▁call▁end｜>";
  return {
      {hermes, R"(<tool_call>{"name":"f","arguments":@}</tool_call>)", "|f@"},
      {hermes, "<tool_call> {\n  \"name\" : \"f\",\n  \"arguments\":  @\n} </tool_call>\n", "|f@"},
      {hermes, R"(A <tool_call>{"name": "f", "arguments": @})", "A|f@"},
      {hermes, tagged + "\n\n" + tagged + tagged, "|f@|f@|f@"},
      {hermes, "A\n" + tagged + "\nB\n" + tagged + " C", "A|f@\nB|f@\nC"},
      {hermes, "<think>R\n" + tagged, "(R)|f@"},
      {hermes, "<think>R\n" + tagged + "\n</think>\n\nA", "(R)|f@A"},
      {llama, "\n " + object, "|f@"},
      {llama, "A {b} " + object + " B", "A {b}|f@\nB"},
      {llama, object + "; " + object + " ; " + object + "\n" + object + ";", "|f@|f@|f@|f@"},
      {llama, R"({ "type" : "function", "name": "f", "arguments": @})", "|f@"},
      {llama, R"(A{"name": "f", "parameters": @, "type": "function"})", "A|f@"},
      {coder, "A\n" + function, "A|f@"},
      {coder, function + "\n</tool_call>\nA\n" + function, "|f@A|f@"},
      {coder, "<tool_call>" + function + "</tool_call>", "|f@"},
      {coder, "<think>R\n<tool_call>\n" + function + "\n</tool_call>", "(R)|f@"},
      {syntax_named("gemma4", "gemma4"), "<|channel>thought\nR<|tool_call>call:" + gemma, "(R)|f@"},
      {syntax_named("gemma4"), "<|tool_call>:" + gemma + "A", "|f@A"},
      {syntax_named("glm47", "glm45"), "<think>R" + glm + "\n</tool_call>\n" + glm + "</tool_call>",
       "(R)|f@|f@"},
      {syntax_named("mistral"),
       R"([TOOL_CALLS][ {"name":"f","arguments":@},{"name": "f", "arguments": @, "id": "a0b0c0d0E"} ])",
       "|f@|f@"},
      {mistral, "[THINK]R[TOOL_CALLS]f@[TOOL_CALLS]fg{}", "(R)|f@|fg{}"},
      {harmony, "<|channel|>analysis to=functions.f <|constrain|>json<|message|>@", "|f@"},
      {harmony, " to=functions.f<|channel|>commentary<|message|>@", "|f@"},
      {syntax_named("lfm2"), "<|tool_call_start|>[f(a='7'),fg()]<|tool_call_end|>\nA", "|f@|fg{}A"},
      {syntax_named("olmo3"), "f(a='7')\nfg()", "|f@|fg{}"},
      {syntax_named("olmo3"), "<function_calls>\nf(a='7')\n\nfg()\n</function_calls>", "|f@|fg{}"},
      {syntax_named("deepseek_v31"),
       "<｜tool▁calls▁begin｜>" + deepseek + "\n" + deepseek + "<｜tool▁calls▁end｜>A", "|f@|f@A"}};
}

TEST(CallVariants, EachIsParsedAndItsSchemaIsEnforced) {
  for (const auto& [syntax, output, parsed] : call_variants()) {
    const std::string written = replace_all(output, "@", R"({"a": "7"})");
    SCOPED_TRACE(written);
    for (const bool are_special : {false, true}) {
      ToolRequest request(syntax, are_special);
      EXPECT_EQ(request.parse(written), replace_all(parsed, "@", R"({"a": "7"})"));
      EXPECT_TRUE(request.accepts(written));
      request.schema["properties"]["a"]["const"] = "8";
      EXPECT_FALSE(request.accepts(written));
      EXPECT_TRUE(request.accepts(replace_all(written, "7", "8")));
    }
  }
}

TEST(CallVariants, TextThatOnlyResemblesACallStaysText) {
  const std::vector<std::pair<const char*, std::string>> texts{
      {"llama3_json", R"(A {"name": "Ada", "parameters": {}} {"name": "f"} {"name": "f", )"},
      {"qwen3_coder", "A <function=other> <function=f"},
      {"olmo3", "Call f(a='7')"},
      {"glm4", "A\nf\n{}"}};
  for (const auto& [name, output] : texts) {
    ToolRequest request(syntax_named(name), false);
    EXPECT_EQ(request.parse(output), output);
    EXPECT_TRUE(request.accepts(output));
  }
}

TEST(CallVariants, TheNameOfAToolThatIsNotStrictMayFollowItsArguments) {
  ToolRequest request(syntax_named("llama3_json"), false);
  request.rules.format.non_strict_tools = {"fg"};
  request.rules.arguments[1] = nullptr;
  const std::string call = R"({"parameters": {"a": {"b": "}"}}, "name": "fg"})";
  const std::string found = R"(|fg{"a": {"b": "}"}})";
  const std::vector<std::pair<std::string, std::string>> outputs{
      {call, found},
      {"A " + call + "; " + call + " B", "A" + found + found + "\nB"},
      {R"({ "type": "function", "arguments":{} ,"name":"fg" })", "|fg{}"},
      {R"({"arguments": {}, "name": "fg", "type": "function"})", "|fg{}"}};
  for (const auto& [output, parsed] : outputs) {
    EXPECT_EQ(request.parse(output), parsed);
    EXPECT_TRUE(request.accepts(output)) << output;
  }
  for (const std::string output :
       {R"(A {"parameters": {"a": 7}, "name": "f"})", R"(A {"parameters": {}, "name": "Ada"})",
        R"({"parameters": {a}, "name": "fg"})", R"({"parameters": [], "name": "fg"})",
        R"(A {"parameters": {}} B)", R"(A {"parameters": {"a")"}) {
    EXPECT_EQ(request.parse(output), output);
    EXPECT_TRUE(request.accepts(output)) << output;
  }
  const std::string large = replace_all(call, "b", std::string(text::kMaxHeldArgumentBytes, 'b'));
  EXPECT_EQ(request.pieces(large, 4096).at(0).text, large);
  EXPECT_EQ(text::find_tool_calls(*request.rules.format.syntax, "A " + call).size(), 1U);

  request.rules.may_call_several = false;
  EXPECT_TRUE(request.accepts("A " + call));
  EXPECT_FALSE(request.accepts(call + " A " + call));
}

TEST(CallVariants, NoSecondCallHidesBehindTextIfOnlyOneIsAllowed) {
  const std::string call = R"({"name": "fg", "parameters": {}})";
  ToolRequest request(syntax_named("llama3_json"), false);
  request.rules.may_call_several = false;
  EXPECT_TRUE(request.accepts("A " + call));
  EXPECT_FALSE(request.accepts(call + " A " + call));
}

TEST(CallVariants, AForcedCallKeepsTheTemplatesSpelling) {
  ToolRequest request(syntax_named("hermes", "qwen3"), false);
  request.rules.must_call = true;
  const std::string call = "<tool_call>\n{\"name\": \"fg\", \"arguments\": {}}\n</tool_call>";
  EXPECT_TRUE(request.accepts("<think>R" + call));
  EXPECT_FALSE(request.accepts(replace_all(call, " ", "")));
  EXPECT_FALSE(request.accepts(call + "A"));
}

TEST(CallVariants, UnderTheFallbackTemplateADraftStaysReasoningAndACallEndsTheAnswer) {
  ToolRequest request({&text::kThinkTags, &text::kFallbackCalls}, false);
  const std::string call = R"(<tool_call>{"name": "fg", "arguments": {}}</tool_call>)";
  const std::string output = "<think>" + call + "</think>" + call;
  EXPECT_EQ(request.parse(output), "(" + call + ")|fg{}");
  EXPECT_TRUE(request.accepts(output));
  EXPECT_FALSE(request.accepts(output + "A"));
}

}  // namespace
}  // namespace kbit::grammar
