// The rows of the methods other than SFT.
#include "base/strings.h"
#include "train/data_fixture.h"

namespace kbit::train {
namespace {

using testing::AllOf;

class MethodRows : public DataTest {
 public:
  static constexpr std::string_view kQuestion = R"({"role": "user", "content": "Q"})";
  static constexpr std::string_view kGood = R"({"role": "assistant", "content": "yes"})";
  static constexpr std::string_view kBad = R"({"role": "assistant", "content": "no"})";
  const std::string asked = "<|user|>user\nQ<|end|>\n<|user|>assistant\n";
  const Strings chat_pair{asked + "⟦yes<|end|>\n⟧", asked + "⟦no<|end|>\n⟧"};

  /// Fills in {q}, {good} and {bad} with messages.
  static std::string with_messages(std::string row) {
    row = replace_all(row, "{q}", kQuestion);
    return replace_all(replace_all(row, "{good}", kGood), "{bad}", kBad);
  }
  /// Holds out half of `rows`, and checks that the saved rows and the recorded split both give the
  /// held-out examples again.
  void expect_held_out_again(const Strings& rows) {
    options.eval_fraction = 0.5;
    options.keeps_held_out_rows = true;
    prepare(rows);
    const TrainingData run = data;
    ASSERT_FALSE(run.held_out.examples.empty());
    run.record.write(folder.path());
    options.eval_fraction = 0;
    options.classes = run.classes;
    options.only_held_out = DataRecord::read(folder / kDataRecordFile).split;
    EXPECT_EQ(prepare(rows), shown(run.held_out));
    options.only_held_out.reset();
    static_cast<ColumnOptions&>(options) = {};
    write_file(options.files[0], run.held_out_rows);
    data = prepare_data(options, model);
    EXPECT_EQ(shown(data.train), shown(run.held_out));
    EXPECT_EQ(data.train.labels, run.held_out.labels);
  }
  static Strings numbered(std::string_view row) {
    Strings rows;
    for (int i = 0; i < 20; ++i)
      rows.push_back(replace_all(with_messages(std::string(row)), "#", std::to_string(i)));
    return rows;
  }
};

TEST_F(MethodRows, OfPairsInEveryStyleAreTheSame) {
  options.kind = RowKind::pairs;
  for (const char* row : {
           R"({"prompt": [{q}], "chosen": [{good}], "rejected": [{bad}]})",
           R"({"chosen": [{q}, {good}], "rejected": [{q}, {bad}]})",
           R"({"prompt": "Q", "chosen": [{q}, {good}], "rejected": [{q}, {bad}]})",
           R"({"instruction": "Q", "input": "", "output": "x", "chosen": "yes", "rejected": "no"})",
           R"({"question": "Q", "chosen": "yes", "rejected": "no"})",
           R"({"conversations": [{"from": "human", "value": "Q"}],
               "chosen": {"from": "gpt", "value": "yes"}, "rejected": {"from": "gpt", "value": "no"}})",
           R"({"conversation": [{q}], "chosen": {good}, "rejected": {bad}})",
           R"({"messages": [{q}], "chosen": "yes", "rejected": "no"})",
           R"({"input": {"messages": [{q}]}, "preferred_output": [{good}],
               "non_preferred_output": [{bad}]})",
       }) {
    EXPECT_EQ(prepare({with_messages(row)}), chat_pair) << row;
  }
}

TEST_F(MethodRows, OfPairsKeepTheirHistoryInThePrompt) {
  options.kind = RowKind::pairs;
  const Strings pair = prepare(
      {R"({"instruction": "Q", "history": [["1", "2"]], "chosen": "yes", "rejected": "no"})"});
  const std::string history = "<|user|>user\n1<|end|>\n<|user|>assistant\n2<|end|>\n";
  EXPECT_THAT(pair, ElementsAre(history + chat_pair[0], history + chat_pair[1]));
}

TEST_F(MethodRows, OfPlainPairsEndInOneEosToken) {
  options.kind = RowKind::pairs;
  const Strings pair{"Sky:⟦ blue<|end|>⟧", "Sky:⟦ red<|end|>⟧"};
  EXPECT_EQ(prepare({R"({"prompt": "Sky:", "chosen": " blue", "rejected": " red<|end|>"})"}), pair);
  EXPECT_THAT(data.notices, ElementsAre(HasSubstr("--prompt-field 'prompt'")));
  EXPECT_EQ(prepare({R"({"chosen": "Sky: blue", "rejected": "Sky: red"})"}), pair);
  // The two letters share their first byte.
  EXPECT_THAT(prepare({R"({"chosen": "caé", "rejected": "caè"})"}),
              ElementsAre("ca⟦é<|end|>⟧", "ca⟦è<|end|>⟧"));
}

TEST_F(MethodRows, OfLongPairsAreCutOrDropped) {
  options.kind = RowKind::pairs;
  options.max_length = 5;
  const Strings rows{R"({"prompt": "TUV", "chosen": "WXY", "rejected": "Z"})",
                     R"({"prompt": "TUVWX", "chosen": "Y", "rejected": "Z"})",
                     R"({"prompt": "T", "chosen": "U", "rejected": "V", "margin": 0.5})"};
  EXPECT_THAT(prepare(rows), ElementsAre("TUV⟦WX⟧", "TUV⟦Z<|end|>⟧", "T⟦U<|end|>⟧", "T⟦V<|end|>⟧"));
  EXPECT_EQ(data.train.truncated.size(), 1);
  EXPECT_THAT(data.train.dropped.at(0).reason, HasSubstr("the prompt has 5 tokens"));
  options.kind = RowKind::scored_pairs;
  EXPECT_THAT(prepare(rows), ElementsAre("T⟦U<|end|>⟧", "T⟦V<|end|>⟧"));
  EXPECT_THAT(data.train.margins, ElementsAre(0.5F));
  EXPECT_EQ(data.train.dropped.size(), 2);
}

TEST_F(MethodRows, OfPairsNeedAMethod) {
  const Strings rows{R"({"question": "Q", "chosen": "yes", "rejected": "no"})"};
  options.refuses_pairs = true;
  EXPECT_THAT(refusal(rows), AllOf(HasSubstr("--method dpo"), HasSubstr("--method sft")));
  options.prompt_field = "question";
  options.completion_field = "chosen";
  EXPECT_THAT(prepare(rows), ElementsAre(asked + "⟦yes<|end|>⟧\n"));
}

TEST_F(MethodRows, ForKtoKeepUndesirableCompletions) {
  options.kind = RowKind::labelled_completions;
  for (const Strings& rows :
       std::vector<Strings>{{R"({"prompt": [{q}], "completion": [{good}], "label": true})",
                             R"({"prompt": [{q}], "completion": [{bad}], "label": false})"},
                            {R"({"messages": [{q}, {good}], "kto_tag": "true"})",
                             R"({"instruction": "Q", "output": "no", "label": 0})"},
                            {R"({"chosen": [{q}, {good}], "rejected": [{q}, {bad}]})"}}) {
    Strings filled;
    for (const std::string& row : rows) filled.push_back(with_messages(row));
    EXPECT_EQ(prepare(filled), chat_pair);
    EXPECT_THAT(data.train.labels, ElementsAre(1, 0));
  }
  prepare({R"({"prompt": "a", "completion": "b", "label": true})"});
  const std::uint64_t digest = data.digest;
  prepare({R"({"prompt": "a", "completion": "b", "label": false})"});
  EXPECT_NE(data.digest, digest);
}

TEST_F(MethodRows, OfPromptsKeepTheirColumns) {
  options.kind = RowKind::prompts;
  EXPECT_THAT(prepare({R"({"prompt": "2+2=", "tests": [4], "label": false})"}),
              ElementsAre("2+2="));
  EXPECT_EQ(data.train.prompts.at(0).prompt, "2+2=");
  EXPECT_EQ(data.train.prompts[0].columns.dump(), R"({"tests":[4],"label":false})");
  const std::uint64_t digest = data.digest;
  prepare({R"({"prompt": "2+2=", "tests": [5], "label": false})"});
  EXPECT_NE(data.digest, digest);

  for (const char* row :
       {R"({"prompt": [{q}], "question": "other", "answer": "yes"})",
        R"({"question": "Q", "answer": "yes"})", R"({"instruction": "Q", "output": "yes"})",
        R"({"prompt": "Q", "response": "yes"})", R"({"messages": [{q}, {good}]})",
        R"({"chosen": [{q}, {good}], "rejected": [{q}, {bad}]})"}) {
    EXPECT_THAT(prepare({with_messages(row)}), ElementsAre(asked)) << row;
    EXPECT_EQ(data.train.prompts.at(0).prompt, Json::array({Json::parse(kQuestion)}));
    EXPECT_EQ(data.train.prompts[0].columns["answer"], "yes") << row;
  }
  EXPECT_THAT(prepare({R"({"text": "Once"})"}), ElementsAre("Once"));
  options.response_template = "A:";
  EXPECT_THAT(prepare({R"({"text": "Q A: 7"})"}), ElementsAre("Q A:"));
  EXPECT_EQ(data.train.prompts.at(0).columns["answer"], "7");
}

TEST_F(MethodRows, ThatAreScoredKeepTheirPromptsOrBecomePrompts) {
  options.is_only_scored = options.keeps_rows = options.accepts_prompts = true;
  prepare({turns({"1", "2", "3", "4"})});
  EXPECT_EQ(data.train.kind, RowKind::answers);
  EXPECT_EQ(data.train.prompts.at(0).prompt.size(), 3);
  EXPECT_THAT(prepare({turns({"Q"})}), ElementsAre(asked));
  EXPECT_EQ(data.train.kind, RowKind::prompts);
}

TEST_F(MethodRows, OfClassesAreNumberedByNameOrIndex) {
  options.kind = RowKind::classes;
  EXPECT_THAT(prepare({R"({"text": "a", "label": "spam"})",
                       with_messages(R"({"messages": [{q}], "label": "ham"})")}),
              ElementsAre("a", "<|user|>user\nQ<|end|>\n"));
  EXPECT_THAT(data.classes, ElementsAre("ham", "spam"));
  EXPECT_THAT(data.train.labels, ElementsAre(1, 0));
  const Strings indices{R"({"text": "a", "label": 2.0, "label_text": "good"})",
                        R"({"text": "b", "label": "0"})"};
  prepare(indices);
  EXPECT_THAT(data.classes, ElementsAre("0", "1", "good"));
  EXPECT_THAT(data.train.labels, ElementsAre(2, 0));
  prepare({R"({"text": "a", "label": true})", R"({"text": "b", "label": false})"});
  EXPECT_THAT(data.train.labels, ElementsAre(1, 0));
  prepare({R"({"text": "a", "label": 1})", R"({"text": "b", "label": -1})"});
  EXPECT_THAT(data.classes, ElementsAre("-1", "1"));

  options.classes = {"bad", "Good"};
  prepare(indices);
  EXPECT_THAT(data.train.labels, ElementsAre(1, 0));
  EXPECT_THAT(refusal({R"({"text": "a", "label": "so-so"})"}), HasSubstr("[bad, Good]"));
  EXPECT_THAT(refusal({R"({"text": "a", "label": 0.5})"}), HasSubstr("regression"));
  EXPECT_THAT(refusal({R"({"text": "a", "label": [1, 0]})"}), HasSubstr("multi-label"));
  options.classes.clear();
  EXPECT_THAT(refusal({R"({"text": "a", "label": 1})"}), HasSubstr("the same label"));
}

TEST_F(MethodRows, OfTheWrongKindNameTheColumnsNeeded) {
  const Strings sft{R"({"question": "Q", "answer": "A"})"};
  for (const auto& [kind, needed] : {std::pair{RowKind::pairs, "chosen and rejected"},
                                     {RowKind::scored_pairs, "chosen and rejected"},
                                     {RowKind::labelled_completions, "label of true or false"},
                                     {RowKind::classes, "text or messages, and label"}}) {
    options.kind = kind;
    EXPECT_THAT(refusal(sft), AllOf(HasSubstr(needed), HasSubstr("[question, answer]")));
  }
  options.kind = RowKind::prompts;
  EXPECT_THAT(refusal({R"({"a": "Q", "b": "A"})"}), HasSubstr("prompt, messages"));
}

TEST_F(MethodRows, OfEveryKindAreHeldOutAndSaved) {
  const DataOptions usual = options;
  for (const auto& [kind, row] :
       {std::pair{RowKind::pairs, R"({"question": "#", "chosen": "a", "rejected": "b"})"},
        {RowKind::pairs, R"({"chosen": "#: a", "rejected": "#: b"})"},
        {RowKind::scored_pairs, R"({"chosen": "a#", "rejected": "b#"})"},
        {RowKind::labelled_completions, R"({"question": "#", "answer": "a", "label": false})"},
        {RowKind::labelled_completions, R"({"prompt": "#", "chosen": "a", "rejected": "b"})"},
        {RowKind::prompts, R"({"question": "#", "answer": "a", "system": "S"})"},
        {RowKind::classes, R"({"text": "t#", "label": #})"}}) {
    SCOPED_TRACE(row);
    options = usual;
    options.kind = kind;
    expect_held_out_again(numbered(row));
  }
}

TEST_F(MethodRows, ThatARunHeldOutCanBeReadAsAnotherKind) {
  const Strings rows = numbered(R"({"chosen": "#: a", "rejected": "#: b"})");
  options.kind = RowKind::pairs;
  options.eval_fraction = 0.5;
  prepare(rows);
  const size_t pairs = data.held_out.examples.size() / 2;
  options.kind = RowKind::answers;
  options.eval_fraction = 0;
  options.only_held_out = data.record.split;
  EXPECT_EQ(prepare(rows).size(), pairs);
}

}  // namespace
}  // namespace kbit::train
