#include "train/data/dataset.h"

#include <algorithm>

#include "train/data_fixture.h"

namespace kbit::train {
namespace {

using Rows = DataTest;

TEST_F(Rows, OfEverySchemaAreDetected) {
  const std::string chat = "<|user|>user\nQ<|end|>\n<|user|>assistant\n⟦7<|end|>⟧\n";
  const Strings same{
      turns({"Q", "7"}),
      R"({"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "7"}]})",
      R"({"messages": [{"role": "Human", "content": [{"type": "text", "text": "Q"}]},
                       {"role": "gpt", "content": "7", "tool_calls": null}], "tools": []})",
      R"({"question": "Q", "answer": 7})",
      R"({"instruction": "Q", "input": "", "output": "7"})",
      R"({"prompt": [{"role": "user", "content": "Q"}],
          "completion": [{"role": "assistant", "content": "7"}]})"};
  EXPECT_EQ(prepare(same), Strings(same.size(), chat));
  EXPECT_THAT(data.notices, ElementsAre(HasSubstr("messages (2 rows)")));

  EXPECT_THAT(prepare({R"({"prompt": "Q:", "completion": " 7"})", R"({"text": "Q: 7", "n": 1})"}),
              ElementsAre("Q:⟦ 7<|end|>⟧", "Q⟦: 7<|end|>⟧"));
  EXPECT_THAT(data.notices, ElementsAre(HasSubstr("differ in schema"), HasSubstr("--raw"),
                                        "these columns are not used: n"));
  EXPECT_EQ(data.train.tokens(), 10);
  EXPECT_EQ(data.train.trained_tokens(), 7);
}

TEST_F(Rows, OfPreferencesTrainWhatWasChosen) {
  const std::string question = R"({"role": "user", "content": "Q"})";
  const std::string answer = R"({"role": "assistant", "content": "7"})";
  const Strings same{R"({"instruction": "Q", "output": "8", "chosen": "7", "rejected": "9"})",
                     fmt::format(R"({{"prompt": [{}], "chosen": [{}]}})", question, answer),
                     fmt::format(R"({{"prompt": "Q", "chosen": [{}, {}]}})", question, answer),
                     fmt::format(R"({{"chosen": [{}, {}]}})", question, answer),
                     fmt::format(R"({{"input": {{"messages": [{}]}}, "preferred_output": [{}]}})",
                                 question, answer),
                     fmt::format(R"({{"conversations": [{}], "chosen": {}}})", question, answer)};
  EXPECT_EQ(prepare(same), Strings(same.size(), prepare({turns({"Q", "7"})}).at(0)));
  prepare({same[0]});
  EXPECT_THAT(data.notices, ElementsAre(HasSubstr("`chosen`"), HasSubstr("output, rejected")));
}

TEST_F(Rows, WithCallsInAnyStyleAreTheSame) {
  const Strings calls = prepare({
      R"({"tools": [{"type": "function", "function": {"name": "f"}}], "messages": [
          {"role": "user", "content": "Q"},
          {"role": "assistant", "tool_calls": [
              {"function": {"name": "f", "arguments": {"a": 1, "b": null}}}]},
          {"role": "tool", "content": "2"}, {"role": "assistant", "content": "A"}]})",
      R"({"tools": "[{\"name\": \"f\"}]", "conversations": [{"from": "human", "value": "Q"},
          {"from": "function_call", "value": "{\"name\": \"f\", \"arguments\": {\"a\": 1}}"},
          {"from": "observation", "value": "2"}, {"from": "gpt", "value": "A"}]})",
      R"({"functions": [{"name": "f"}], "messages": [{"role": "user", "content": "Q"},
          {"role": "assistant", "function_call": {"name": "f", "arguments": "{\"a\": 1}"}},
          {"role": "function", "content": "2"}, {"role": "assistant", "content": "A"}]})"});
  EXPECT_EQ(calls, Strings(3, calls.at(0)));
  EXPECT_THAT(calls[0], HasSubstr("⟦<tool_call>\n{\"name\": \"f\", \"arguments\": {\"a\": 1}}"));
}

TEST_F(Rows, TakeTheColumnsThatAreNamed) {
  const Strings rows{R"({"mr": "Q", "ref": "xyz"})"};
  EXPECT_THAT(refusal(rows), testing::AllOf(HasSubstr("[mr, ref]"), HasSubstr("--prompt-field")));
  options.dataset_text_field = "ref";
  EXPECT_THAT(prepare(rows), ElementsAre("x⟦yz<|end|>⟧"));
  options.dataset_text_field = "";
  options.prompt_field = "mr";
  EXPECT_THAT(refusal(rows), HasSubstr("give both"));
  options.completion_field = "ref";
  EXPECT_THAT(prepare(rows), ElementsAre(HasSubstr("Q<|end|>\n<|user|>assistant\n⟦xyz<|end|>⟧")));
}

TEST_F(Rows, WithAnImageColumnAreRefusedUnlessARunIsResumed) {
  const Strings rows{R"({"question": "Q", "answer": "A", "image": "cat.png"})"};
  EXPECT_THAT(refusal(rows), HasSubstr("is image input"));
  options.compat = CompatVersion::v2;
  EXPECT_THAT(prepare(rows), ElementsAre(HasSubstr("⟦A")));
}

TEST_F(Rows, WithMediaInAMessageAreRefusedUnlessARunIsResumed) {
  for (const std::string key : {"images", "audio", "video"}) {
    const Strings rows{R"({"messages": [{"role": "user", "content": "Q", ")" + key +
                       R"(": ["cat"]}, {"role": "assistant", "content": "A"}]})"};
    options.compat = CompatVersion::v3;
    EXPECT_THAT(refusal(rows), HasSubstr("input, which is not supported"));
    for (const CompatVersion compat : {CompatVersion::v1, CompatVersion::v2}) {
      options.compat = compat;
      EXPECT_EQ(prepare(rows), prepare({turns({"Q", "A"})}));
    }
  }
}

TEST_F(Rows, TrainTheirPromptsOnRequest) {
  const Strings rows{turns({"Q", "A"}), R"({"prompt": "Q:", "completion": "A"})"};
  options.assistant_only_loss = false;
  EXPECT_THAT(prepare(rows), ElementsAre("<|user|>⟦user\nQ<|end|>\n<|user|>assistant\nA<|end|>\n⟧",
                                         "Q:⟦A<|end|>⟧"));
  options.completion_only_loss = false;
  EXPECT_EQ(prepare(rows)[1], "Q⟦:A<|end|>⟧");
}

TEST_F(Rows, GetOneEosAndOneBosToken) {
  use_tokenizer(text::byte_fallback_file(), "</s>");
  use_template("<s>{% for m in messages %}{{ m.content }}</s>{% endfor %}");
  prepare({R"({"text": "hi"})", R"({"text": "<s>hi</s>\n"})",
           R"({"prompt": "hi", "completion": " hi</s>"})"});
  Strings spellings;
  for (const Example& example : data.train.examples) {
    spellings.push_back(spelled(*model.tokenizer, example.ids));
  }
  EXPECT_THAT(spellings, ElementsAre("<s> ▁hi </s>", "<s> ▁hi </s>", "<s> ▁hi ▁hi </s>"));
  EXPECT_EQ(prepare({turns({"hi", "hi"}), turns({"hi", "hi</s>"})}),
            Strings(2, "<s> hi</s>⟦ hi</s>⟧"));
  EXPECT_EQ(spelled(*model.tokenizer, data.train.examples[1].ids), "<s> ▁hi </s> ▁hi </s>");
}

TEST_F(Rows, EndInTheTokenThatIsAskedFor) {
  options.eos_token = "<|user|>";
  EXPECT_THAT(prepare({R"({"text": "xy"})"}), ElementsAre("x⟦y<|user|>⟧"));
  options.eos_token = "<|nothing|>";
  EXPECT_THAT(refusal({R"({"text": "xy"})"}), HasSubstr("'<|nothing|>' is not a token"));
}

TEST_F(Rows, MayEndInATokenThatStartsWithWhiteSpace) {
  use_tokenizer(text::byte_level_file().added("\n<stop>", {"special"}), "\n<stop>");
  prepare({R"({"text": "xy\n<stop> "})"});
  EXPECT_THAT(data.train.examples.at(0).ids, ElementsAre(id("x"), id("y"), id("\n<stop>")));
}

TEST_F(Rows, KeepThePromptsIdsWhereATokenWouldSpanTheBoundary) {
  use_tokenizer(text::byte_fallback_file(), "</s>");
  prepare({R"({"prompt": "h", "completion": "i hi"})"});
  EXPECT_EQ(spelled(*model.tokenizer, data.train.examples[0].ids), "<s> ▁ h i ▁hi </s>");
  EXPECT_EQ(prompt_of(0), model.tokenizer->encode("h", true));
}

TEST_F(Rows, ThatAreTooLongAreTruncatedOrDropped) {
  const auto row = [](size_t prompt, size_t completion) {
    return Json{{"prompt", std::string(prompt, 'p')}, {"completion", std::string(completion, 'c')}}
        .dump();
  };
  options.max_length = 16;
  prepare({row(40, 1), row(14, 1), row(15, 1), row(16, 1), turns({std::string(40, 'p'), "c"})});
  EXPECT_THAT(data.train.lengths(), ElementsAre(16, 16));
  EXPECT_EQ(data.train.rows, 5);
  EXPECT_EQ(data.train.truncated.size(), 1U);
  ASSERT_EQ(data.train.dropped.size(), 3U);
  EXPECT_EQ(data.train.dropped[1].row, 4);
  EXPECT_THAT(data.train.dropped[0].reason, HasSubstr("the prompt has 40 tokens"));
  EXPECT_THAT(data.notices, Contains(HasSubstr("dropped 3 of 5 rows")));
  EXPECT_THAT(data.notices, Contains(HasSubstr("1 row of the training data had to be truncated")));

  EXPECT_THAT(refusal({row(40, 1), row(40, 1)}), HasSubstr("raise --max-length"));
}

TEST_F(Rows, ThatAreBadAreReportedByLineAndField) {
  const std::vector<std::pair<std::string, std::string>> faults{
      {R"({"instruction": "Q", "output": {"a": 1}})", "output is a JSON object"},
      {R"({"text": "cut é)", "not valid JSON: parse error at column"},
      {"3", "is a JSON number, not an object"},
      {R"({"question": "Q"})", "answer is missing"},
      {R"({"text": " "})", "text is empty"},
      {R"({"messages": "Q"})", "messages is a JSON string"},
      {R"({"messages": [{"role": "narrator", "content": "Q"}]})", "[0].role is 'narrator'"},
      {R"({"messages": [{"role": "user", "content": [{"type": "image"}]}]})", "[0].content[0]"},
      {R"({"messages": [{"role": "assistant", "content": "A", "weight": 0.5}]})", "weight is 0.5"},
      {turns({" ", "A"}), "messages[0].content is empty"},
      {R"({"instruction": "Q", "output": "A", "history": [["Q"]]})", "history[0] is not a pair"},
      {"1.10", "is a JSON number, not an object"},
      {turns({"Q"}), "messages has no answer"},
      {turns({"Q", ""}), "messages[1].content is empty"},
      {R"({"messages": [{"role": "assistant", "tool_calls": [{"name": "f", "arguments": "{"}]}]})",
       "messages[0].tool_calls[0].arguments is a string that does not hold"},
      {R"({"question": "Q", "answer": "A", "documents": 1})", "documents is a JSON number"}};
  for (const auto& [row, reason] : faults) {
    EXPECT_EQ(prepare({"\xEF\xBB\xBF{\"text\": \"good\"}\r", "", row}).size(), 1U) << row;
    EXPECT_EQ(data.train.rows, 2);
    ASSERT_EQ(data.train.dropped.size(), 1U) << row;
    EXPECT_EQ(data.train.dropped[0].row, 3);
    EXPECT_THAT(data.train.dropped[0].reason, HasSubstr(reason));
    EXPECT_THAT(data.notices, Contains(HasSubstr("line 3 of " + options.files[0].string())));
  }
}

TEST_F(Rows, StopTheRunIfTooManyAreBad) {
  Strings rows(495, R"({"text": "good"})");
  rows.resize(500, "{}");
  EXPECT_EQ(prepare(rows).size(), 495U);
  EXPECT_EQ(prepare({rows[0], "{}", "{}", "{}", "{}"}).size(), 1U);
  rows[6] = "{}";
  EXPECT_THAT(refusal(rows), testing::AllOf(HasSubstr("6 of 500 rows of the training data cannot"),
                                            HasSubstr("line 7 of"), HasSubstr("and 5 more")));
  options.max_bad_fraction = 0.2;
  EXPECT_EQ(prepare(rows).size(), 494U);
  options.max_bad_fraction = 0;
  EXPECT_THAT(refusal({rows[0], "{}"}), HasSubstr("over 0%"));
  EXPECT_THAT(refusal({""}), HasSubstr("has no rows"));
}

TEST_F(Rows, AreHeldOutBySeed) {
  Strings rows;
  for (int i = 10; i < 30; ++i) rows.push_back(Json{{"text", fmt::format("x{}", i)}}.dump());
  const Strings all = prepare(rows);
  const std::uint64_t digest = data.digest;
  EXPECT_EQ(data.held_out.rows, 0);

  options.eval_fraction = 0.25;
  const Strings kept = prepare(rows);
  const Strings held = shown(data.held_out);
  EXPECT_GT(data.held_out.rows, 0);
  EXPECT_NE(data.digest, digest);
  Strings merged;
  std::ranges::merge(kept, held, std::back_inserter(merged));
  EXPECT_EQ(merged, all);
  EXPECT_EQ(prepare(rows), kept);
  options.seed = 1;
  EXPECT_NE(prepare(rows), kept);
  EXPECT_THAT(refusal({rows[0]}), HasSubstr("leaves none"));

  options.eval_files = {folder / "held.jsonl"};
  write_file(options.eval_files[0], rows[0]);
  EXPECT_THAT(refusal(rows), HasSubstr("both given"));
  options.eval_fraction = 0;
  prepare(rows);
  EXPECT_EQ(data.digest, digest);
  EXPECT_THAT(shown(data.held_out), ElementsAre(all[0]));
}

TEST_F(Rows, AreNeverAllHeldOutOrAllTrained) {
  const auto row = [](const std::string& prompt, const std::string& completion) {
    return Json{{"prompt", prompt}, {"completion", completion}}.dump();
  };
  options.max_length = 16;
  const Strings with_unusable{row("a", "x"), row(std::string(40, 'p'), "x"), row("b", "x")};
  const Strings with_one_prompt{row("a", "x"), row("a", "y")};
  for (const double fraction : {1e-9, 0.5, 1 - 1e-9}) {
    options.eval_fraction = fraction;
    for (options.seed = 0; options.seed < 8; ++options.seed) {
      for (const Strings& rows : {with_unusable, with_one_prompt}) {
        EXPECT_EQ(prepare(rows).size(), 1U);
        EXPECT_EQ(data.held_out.examples.size(), 1U);
      }
    }
  }
  EXPECT_THAT(data.notices, Contains(HasSubstr("the same prompt")));
}

TEST_F(Rows, TellWhetherAnyChatIsTrained) {
  const std::string text = R"({"text": "xy"})";
  prepare({text, R"({"prompt": "x", "completion": "y"})"});
  EXPECT_FALSE(data.trains_chats);
  prepare({text, turns({"Q", "A"})});
  EXPECT_TRUE(data.trains_chats);
  prepare({text, R"({"question": "Q", "answer": "A", "label": false})"});
  EXPECT_FALSE(data.trains_chats);

  options.eval_files = {folder / "held.jsonl"};
  write_file(options.eval_files[0], turns({"Q", "A"}));
  prepare({text});
  EXPECT_FALSE(data.trains_chats);
}

TEST_F(Rows, HaveADigestThatCoversLabels) {
  const Strings rows{R"({"prompt": "xy", "completion": "z"})"};
  prepare(rows);
  const std::uint64_t digest = data.digest;
  options.completion_only_loss = false;
  prepare(rows);
  EXPECT_NE(data.digest, digest);
}

}  // namespace
}  // namespace kbit::train
