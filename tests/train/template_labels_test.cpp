// The labels under the real chat templates of model families.
#include <fmt/core.h>

#include "base/strings.h"
#include "text/family_templates.h"
#include "text/output/output_syntax.h"
#include "train/data_fixture.h"

namespace kbit::train {
namespace {

class FamilyLabels : public DataTest {
 public:
  void SetUp() override {
    if (text::family_template("gpt-oss").empty())
      GTEST_SKIP() << "the chat templates are not present";
    DataTest::SetUp();
    write_file(folder / "tokenizer_config.json", R"({"bos_token": "<s>", "eos_token": "</s>"})");
    use_tokenizer(text::family_tokenizer_file(true), "</s>");
  }

  void use_family(std::string_view name) {
    use_template(text::family_template(name));
    model.end_ids = text::syntax_stop_ids(*model.chat, *model.tokenizer);
    for (const char* end : {"</s>", "<|im_end|>", "<|end_of_text|>", "<|user|>", "<|observation|>"})
      model.end_ids.push_back(id(end));
  }

  /// Returns the trained text of each answer.
  Strings trained(const std::string& row) {
    constexpr std::string_view kOpen = "⟦";
    Strings spans;
    for (const std::string& example : prepare({row})) {
      for (size_t at = 0; (at = example.find(kOpen, at)) != std::string::npos;) {
        at += kOpen.size();
        spans.push_back(example.substr(at, example.find("⟧", at) - at));
      }
    }
    EXPECT_EQ(data.chat_template, "");
    return spans;
  }

  static std::string with_tool(std::string_view messages, bool thinks) {
    return fmt::format(R"({{"chat_template_kwargs": {{"enable_thinking": {}}},
        "tools": [{{"name": "f", "description": "F", "parameters": {{}}}}],
        "messages": [{{"role": "user", "content": "Q1"}}, {}]}})",
                       thinks, messages);
  }
};

TEST_F(FamilyLabels, AreTheAssistantsTokensAndItsEndToken) {
  struct Family {
    std::string name;
    /// What the model writes before and after its reasoning, if it has any.
    std::string before;
    std::string after;
    std::string call;
    /// The answer, with {} for its text.
    std::string answer;
  };
  const std::string xml =
      "<tool_call>\n<function=f>\n<parameter=a>\nx\n</parameter>\n</function>\n</tool_call>";
  const std::string json =
      "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"a\": \"x\"}}\n</tool_call>";
  const std::string gemma = "<|tool_call>call:f{a:<|\"|>x<|\"|>}<tool_call|><|tool_response>";
  const std::string chatml = "{}<|im_end|>";
  const std::vector<Family> families{
      {"Qwen3.5-0.8B", "", "\n</think>\n\n", xml + "<|im_end|>", chatml},
      {"Qwen3.6", "", "\n</think>\n\n", xml + "<|im_end|>", chatml},
      {"Qwen3.8", "", "\n</think>\n\n", xml + "<|im_end|>", chatml},
      {"Nemotron-3-Nano", "", "\n</think>\n", xml + "\n<|im_end|>", chatml},
      {"Qwen3-VL", "", "", json + "<|im_end|>", chatml},
      {"Granite-4.0", "", "", json + "<|end_of_text|>", "{}<|end_of_text|>"},
      {"Olmo-3-Instruct", "", "", R"(<function_calls>f(a="x")</function_calls></s>)", "{}</s>"},
      {"LFM2.5", "<think>", "</think>", "<|tool_call_start|>[f(a='x')]<|tool_call_end|><|im_end|>",
       chatml},
      {"Ministral-3-Reasoning", "[THINK]", "[/THINK]", R"([TOOL_CALLS]f[ARGS]{"a": "x"}</s>)",
       "{}</s>"},
      {"GLM-4.7", "", "</think>",
       "<tool_call>f<arg_key>a</arg_key><arg_value>x</arg_value></tool_call><|observation|>",
       "{}<|user|>"},
      {"Gemma-4-31B", "<|channel>thought\n", "\n<channel|>", gemma, "{}<turn|>"},
      {"Gemma-4-E2B", "<|channel>thought\n", "\n<channel|>", gemma, "{}<turn|>"},
      {"gpt-oss", "<|channel|>analysis<|message|>", "<|end|><|start|>assistant",
       R"( to=functions.f<|channel|>commentary json<|message|>{"a": "x"}<|call|>)",
       "<|channel|>final<|message|>{}<|return|>"},
      {"Muse-Glimmer", " to=self<|message|>", "<|eom|><|start|>assistant",
       " to=f<|message|><atem:function_calls>\n<atem:invoke name=\"f\">\n"
       "<atem:parameter name=\"a\">x</atem:parameter>\n</atem:invoke>\n"
       "</atem:function_calls><|eot|>",
       " to=user<|message|>{}<|eot|>"}};
  const std::string plain = R"(
      {"role": "assistant", "tool_calls": [{"name": "f", "arguments": {"a": "x"}}]},
      {"role": "tool", "content": "Result"}, {"role": "assistant", "content": "A1"},
      {"role": "user", "content": "Q2"}, {"role": "assistant", "content": "A2"})";
  const std::string reasoned =
      replace_all(replace_all(plain, R"("tool_calls")", R"("thinking": "R1", "tool_calls")"), "A2",
                  "<think>R2</think>A2");
  for (const Family& family : families) {
    SCOPED_TRACE(family.name);
    use_family(family.name);
    const auto answer = [&](const char* words) { return replace_all(family.answer, "{}", words); };
    // The model must close a block that its prompt opens. Gemma's opens one only after results.
    const std::string closer = family.before.empty() ? family.after : "";
    const std::string after_result = family.name.starts_with("Gemma") ? family.after : closer;
    for (const bool thinks : {false, true}) {
      const std::string first = thinks ? closer : "";
      // Nemotron's template has a line break before a call, which its closed think block lacks.
      const std::string lead = !thinks && family.name == "Nemotron-3-Nano" ? "\n" : "";
      EXPECT_THAT(trained(with_tool(plain, thinks)),
                  ElementsAre(first + lead + family.call,
                              (thinks ? after_result : "") + answer("A1"), first + answer("A2")));
    }
    if (family.after.empty()) continue;
    EXPECT_THAT(
        trained(with_tool(reasoned, true)),
        ElementsAre(family.before + "R1" + family.after + family.call, after_result + answer("A1"),
                    family.before + "R2" + family.after + answer("A2")));
    EXPECT_THAT(data.notices, testing::Not(Contains(HasSubstr("leaves out"))));
  }
}

TEST_F(FamilyLabels, LeaveOutGemmasResultsInsideTheModelsTurn) {
  use_family("Gemma-4-E2B");
  const std::string call = R"({"role": "assistant", "tool_calls": [{"name": "f"}], )";
  const std::string turn =
      "<|tool_call>call:f{}<tool_call|><|tool_response>⟧response:f{value:<|\"|>Result<|\"|>}"
      "<tool_response|>⟦A<turn|>⟧\n";
  EXPECT_THAT(prepare({with_tool(call + R"("content": "Wait."},
      {"role": "tool", "content": "Result"}, {"role": "assistant", "content": "A"})",
                                 false)}),
              ElementsAre(testing::EndsWith("<|turn>model\n⟦Wait." + turn)));
  EXPECT_THAT(prepare({with_tool(call + R"("content": "A",
      "tool_responses": [{"name": "f", "response": "Result"}]})",
                                 false)}),
              ElementsAre(testing::EndsWith("<|turn>model\n⟦" + turn)));
}

TEST_F(FamilyLabels, HoldEachOfHarmonysParallelCalls) {
  use_family("gpt-oss");
  const auto exchange = [](const std::string& name, const std::string& result) {
    return fmt::format(
        "⟦ to=functions.{0}<|channel|>commentary "
        "json<|message|>{{}}<|call|>⟧<|start|>functions.{0} "
        "to=assistant<|channel|>commentary<|message|>\"{1}\"<|end|><|start|>assistant",
        name, result);
  };
  EXPECT_THAT(prepare({with_tool(R"({"role": "assistant",
      "tool_calls": [{"id": "1", "name": "f"}, {"id": "2", "name": "g"}]},
      {"role": "tool", "tool_call_id": "2", "content": "G"},
      {"role": "tool", "tool_call_id": "1", "content": "F"}, {"role": "assistant", "content": "A"})",
                                 false)}),
              ElementsAre(HasSubstr(exchange("f", "F") + exchange("g", "G"))));
}

TEST_F(FamilyLabels, CloseAnOpenThinkBlockAsTheTemplateDoesUnlessARunIsResumed) {
  use_family("GLM-4.7");
  EXPECT_THAT(prepare({turns({"Q", "A"})}), ElementsAre(HasSubstr("<think>⟦</think>A")));
  options.compat = CompatVersion::v2;
  EXPECT_THAT(prepare({turns({"Q", "A"})}), ElementsAre(HasSubstr("<think>\n</think>\n\n⟦A")));
}

TEST_F(FamilyLabels, HoldEverySystemMessage) {
  const std::string row = R"({"prompt": [{"role": "system", "content": "S1"},
      {"role": "developer", "content": "S2"}, {"role": "user", "content": "Q1"},
      {"role": "assistant", "content": "A1"}, {"role": "system", "content": "S3"},
      {"role": "user", "content": "Q2"}], "completion": [{"role": "assistant", "content": "A2"}]})";
  for (const char* name :
       {"gpt-oss", "Qwen3.5-0.8B", "Qwen3-VL", "Gemma-4-E2B", "GLM-4.7", "LFM2.5", "Muse-Glimmer",
        "Ministral-3-Reasoning", "SmolLM3", "DeepSeek-R1"}) {
    SCOPED_TRACE(name);
    use_family(name);
    EXPECT_THAT(prepare({row}),
                ElementsAre(testing::AllOf(HasSubstr("S1"), HasSubstr("S2"), HasSubstr("S3"))));
    EXPECT_THAT(trained(row), ElementsAre(HasSubstr("A2")));
  }
  use_family("gpt-oss");
  EXPECT_THAT(prepare({row}), ElementsAre(testing::AllOf(HasSubstr("S1\n\nS2"),
                                                         HasSubstr("user<|message|>S3\n\nQ2"))));
  options.compat = CompatVersion::v2;
  EXPECT_THAT(prepare({row}), ElementsAre(testing::Not(HasSubstr("S2"))));
}

TEST_F(FamilyLabels, RefuseAResultThatTheTemplateWouldDrop) {
  use_family("Gemma-4-E2B");
  const std::string row = with_tool(R"({"role": "assistant", "content": "Calling"},
      {"role": "tool", "content": "Result"}, {"role": "assistant", "content": "A"})",
                                    false);
  prepare({turns({"Q", "A"}), row});
  ASSERT_EQ(data.train.dropped.size(), 1U);
  EXPECT_THAT(data.train.dropped[0].reason,
              HasSubstr("messages[2] is a tool result that follows no"));
  options.compat = CompatVersion::v2;
  EXPECT_THAT(prepare({row}), Contains(HasSubstr("<|turn>observation\nResult")));
}

TEST_F(FamilyLabels, HaveResultsInTheOrderOfTheirCalls) {
  use_family("Qwen3.5-0.8B");
  const std::string row = with_tool(R"({"role": "assistant",
      "tool_calls": [{"id": "1", "name": "f"}, {"id": "2", "name": "g"}]},
      {"role": "tool", "tool_call_id": "2", "content": "G"},
      {"role": "tool", "tool_call_id": "1", "content": "F"}, {"role": "assistant", "content": "A"})",
                                    false);
  const std::string between = "\n</tool_response>\n<tool_response>\n";
  EXPECT_THAT(prepare({row}), Contains(HasSubstr("F" + between + "G")));
  EXPECT_THAT(prepare({replace_all(row, R"(_id": "1")", R"(_id": "3")")}),
              Contains(HasSubstr("G" + between + "F")));
  options.compat = CompatVersion::v2;
  EXPECT_THAT(prepare({row}), Contains(HasSubstr("G" + between + "F")));
}

}  // namespace
}  // namespace kbit::train
