#include "text/output/output_parser.h"

#include "support/support.h"
#include "text/output/output_syntax.h"

namespace kbit::text {
namespace {

/// Each run of pieces of one kind, after the kind's number.
std::string parsed_in_steps(const OutputFormat& format, std::string_view text, size_t step,
                            const std::vector<ByteRange>& specials = {}) {
  OutputParser parser(format);
  for (const ByteRange& range : specials) parser.mark_special(range);
  std::string all;
  int last = -1;
  for (size_t at = 0; at < text.size(); at += step) {
    for (const auto& [kind, piece] : parser.push(text.substr(at, step), at + step >= text.size())) {
      const auto number = static_cast<int>(kind);
      if (std::exchange(last, number) != number) all += "|" + std::to_string(number);
      all += piece;
    }
  }
  return all;
}

TEST(OutputParser, DoesNotDependOnChunking) {
  const auto with = [](const char* syntax, Reasoning reasoning = Reasoning::none) {
    return OutputFormat{
        .reasoning = reasoning, .tools = {"f", "go"}, .syntax = find_tool_syntax(syntax)};
  };
  OutputFormat json_or_calls = with("hermes");
  json_or_calls.calls_may_follow_text = false;
  const std::vector<std::tuple<OutputFormat, std::string, std::string>> cases{
      {{}, " <think>a</think> \n", "|1 <think>a</think> \n"},
      {{Reasoning::possible},
       "\n<think>\n a <</b \n</think>\n\nb </think>",
       "|0a <</b|1b </think>"},
      {{Reasoning::possible}, " <thin", "|1 <thin"},
      {{Reasoning::begun}, "a </thi", "|0a </thi"},
      {with("hermes"), "a <tool_cal> \n<tool_", "|1a <tool_cal> \n<tool_"},
      {with("hermes", Reasoning::begun),
       "</think>a\n<tool_call>\n{\"name\": \"f\", \"arguments\": {\"x\": {\"y\": \"}\\\\\"}}}\n"
       "</tool_call>\n<tool_call>\n{\"name\": \"go\", \"arguments\": {\"cut",
       R"(|1a|2f|3{"x": {"y": "}\\"}}|2go|3{"cut)"},
      {json_or_calls, R"({"a": "<tool_call>"})", R"(|1{"a": "<tool_call>"})"},
      {with("mistral"),
       R"([TOOL_CALLS] [{"name": "f", "arguments": {}}, {"name": "go", "arguments": {}}])",
       "|2f|3{}|2go|3{}"},
      {with("llama3_json"), R"({"name": "go", "parameters": {}})", "|2go|3{}"},
      {with("llama3_json"), R"({"name": "gone"})", R"(|1{"name": "gone"})"},
      {with("mistral"), R"([TOOL_CALLS][{"name": "rm", "arguments": {}}])",
       R"(|1[{"name": "rm", "arguments": {}}])"},
      {with("glm4"), "go\n{}", "|2go|3{}"},
      {with("glm4"), "go", "|1go"}};
  for (const auto& [format, text, expected] : cases) {
    for (size_t step = 1; step <= text.size(); ++step)
      ASSERT_EQ(parsed_in_steps(format, text, step), expected) << "in steps of " << step;
  }
}

TEST(OutputParser, TellsASpecialTokenFromItsSpelling) {
  const OutputFormat format{.reasoning = Reasoning::begun, .special_markers = {"</think>"}};
  const std::string_view text = "a</think>b</think>c</think>";
  for (size_t step = 1; step <= text.size(); ++step) {
    ASSERT_EQ(parsed_in_steps(format, text, step, {{10, 18}, {19, 27}}), "|0a</think>b|1c</think>")
        << "in steps of " << step;
  }
}

}  // namespace
}  // namespace kbit::text
