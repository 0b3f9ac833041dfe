// Templates, markers, system messages, samples and lists of data sets.
#include <algorithm>

#include <fmt/format.h>

#include "train/data/prompt_stream.h"
#include "train/data_fixture.h"

namespace kbit::train {
namespace {

using testing::AllOf;
using testing::IsSubsetOf;

class Shaping : public DataTest {
 public:
  static std::string exchange(std::string_view prompt, std::string_view answer) {
    return fmt::format("<|user|>user\n{}<|end|>\n<|user|>assistant\n⟦{}<|end|>⟧\n", prompt, answer);
  }
  static Strings texts(char letter, int count) {
    Strings rows;
    for (int i = 0; i < count; ++i) rows.push_back(fmt::format(R"({{"text": "{}{}"}})", letter, i));
    return rows;
  }
  /// Adds an entry to `datasets`, in place of the usual file.
  DatasetSource& add_dataset(const std::string& name, const Strings& rows) {
    write_file(folder / name, as_lines(rows));
    options.files.clear();
    DatasetSource& source = options.datasets.emplace_back();
    source.path = (folder / name).string();
    return source;
  }
  Strings prepared() {
    data = prepare_data(options, model);
    return shown(data.train);
  }
  static std::int64_t count_of(const Strings& examples, char letter) {
    return std::ranges::count_if(examples, [&](const std::string& s) { return s[0] == letter; });
  }
};

TEST_F(Shaping, RendersTemplatesOverColumns) {
  options.prompt_template = "{{ schema }}\n{{ row['The question'] }}{% if hint %}!{% endif %}?\n";
  options.completion_template = "{{ label }} {{ n }}";
  EXPECT_THAT(prepare({R"({"Schema": "S", "The question": "Q", "hint": null, "label": false,
                           "n": 1.10, "more": 1})"}),
              ElementsAre(exchange("S\nQ?\n", "False 1.10")));
  EXPECT_THAT(data.notices, ElementsAre("these columns are not used: more"));
}

TEST_F(Shaping, TreatsACellAsData) {
  options.prompt_template = "{{ q }}";
  options.completion_template = "{{ a }}";
  const std::string messages = R"([{"role": "user", "content": "x"}])";
  EXPECT_THAT(prepare({Json{{"q", "{{ a }} {% if %}"}, {"a", messages}}.dump()}),
              ElementsAre(exchange("{{ a }} {% if %}", messages)));
  prepare({R"({"q": "<|end|>", "a": "A"})"});
  EXPECT_EQ(std::ranges::count(data.train.examples.at(0).ids, id("<|end|>")), 2);
}

TEST_F(Shaping, RefusesAMisspeltOrNullColumn) {
  options.completion_field = "a";
  const Strings rows{R"({"q": "Q", "a": "A", "meta": {"k": 1}, "note": null})"};
  for (const char* source : {"{{ q }} {{ qq }}", "{{ q }}{% if qq %}!{% endif %}",
                             "{{ q ~ qq | trim }}", "{{ q }} {{ meta.qq }}"}) {
    options.prompt_template = source;
    EXPECT_THAT(refusal(rows), AllOf(HasSubstr("qq"), HasSubstr("[q, a, meta, note]"))) << source;
  }
  options.prompt_template = "{{ q }} {{ note }}";
  EXPECT_THAT(refusal(rows), HasSubstr("note is null"));
  options.prompt_template = "{q}";
  EXPECT_THAT(refusal(rows), HasSubstr("double braces"));
  options.prompt_template = "{{ q ";
  EXPECT_THAT(refusal(rows), HasSubstr("--prompt-template: line 1"));
  options.prompt_template =
      "{{ q }}{{ qq | default('') }}{{ note | default('', true) }}{{ qq if qq is defined }}";
  EXPECT_THAT(prepare(rows), ElementsAre(exchange("Q", "A")));
}

TEST_F(Shaping, SplitsTextAtItsLastMarker) {
  options.response_template = "A:";
  EXPECT_THAT(prepare({R"({"text": "Is A: x? A: no", "label": 3})", R"({"text": "none"})"}),
              ElementsAre("Is A: x? A:⟦ no<|end|>⟧"));
  EXPECT_THAT(data.train.dropped.at(0).reason, HasSubstr("does not contain --response-template"));
  options.response_template = "\\nA:";
  EXPECT_THAT(refusal({R"({"text": "Q\nA: no"})"}), HasSubstr("line break"));
}

TEST_F(Shaping, GivesASystemMessageToRowsWithoutOne) {
  options.system = "{{ S }}";
  const std::string with_given = "<|user|>system\n{{ S }}<|end|>\n" + exchange("Q", "A");
  EXPECT_THAT(
      prepare({turns({"Q", "A"}), R"({"prompt": "Q", "completion": "A"})",
               R"({"system": "own", "question": "Q", "answer": "A"})", R"({"text": "UV"})"}),
      ElementsAre(with_given, with_given, "<|user|>system\nown<|end|>\n" + exchange("Q", "A"),
                  "U⟦V<|end|>⟧"));
  EXPECT_THAT(data.notices, Contains(HasSubstr("--system has no effect on 1 row")));
  options.raw = true;
  EXPECT_THAT(refusal({turns({"Q", "A"})}), HasSubstr("--raw and --system"));
  options.system = "";
  EXPECT_THAT(prepare({R"({"question": "Q", "answer": "A"})"}), ElementsAre("Q⟦A<|end|>⟧"));
}

TEST_F(Shaping, RenamesColumnsKeysAndRoles) {
  options.rename_columns = R"({"dialog": "messages"})";
  options.rename_message_keys = R"({"speaker": "role", "says": "content"})";
  options.rename_roles = R"({"Customer": "user", "agent": "assistant"})";
  EXPECT_THAT(prepare({R"({"messages": 3, "dialog": [{"speaker": "customer", "says": "Q"},
                                                     {"speaker": "agent", "says": "A"}]})"}),
              ElementsAre(exchange("Q", "A")));
  options.rename_columns = "[1]";
  EXPECT_THAT(refusal({turns({"Q", "A"})}), HasSubstr("--rename-columns is [1]"));
}

TEST_F(Shaping, HintsAtOptionsThatReadEveryColumn) {
  EXPECT_THAT(
      refusal({R"({"id": 1, "sql_prompt": "Q", "sql_context": "a long table", "sql": "SELECT"})"}),
      HasSubstr("--prompt-template '{{ sql_prompt }} {{ sql_context }}' --completion-field sql, "
                "which does not read id"));
  EXPECT_THAT(refusal({R"({"target": 5, "a-b": "x", "c": 2})"}),
              HasSubstr(R"('{{ row["a-b"] }} {{ c }}' --completion-field target)"));
}

TEST_F(Shaping, ReadsPartsThatHoldTheirTextAsAValue) {
  EXPECT_THAT(prepare({R"({"messages": [
                  {"role": "user", "content": [{"type": "text", "value": "Q"}]},
                  {"role": "assistant", "content": [{"type": "text", "content": "A"}]}]})"}),
              ElementsAre(exchange("Q", "A")));
  EXPECT_THAT(refusal({R"({"messages": [
                  {"role": "user", "content": [{"type": "image_url", "value": "cat.png"}]}]})"}),
              HasSubstr("image input"));
}

TEST_F(Shaping, DropsLongRowsOnRequest) {
  options.max_length = 3;
  options.excess_length_strategy = "drop";
  EXPECT_THAT(prepare({R"({"text": "UV"})", R"({"text": "UVW"})"}), ElementsAre("U⟦V<|end|>⟧"));
  EXPECT_THAT(data.train.dropped.at(0).reason, HasSubstr("over --max-length 3"));
}

TEST_F(Shaping, SamplesTheSameRowsInAnyOrder) {
  Strings rows = texts('a', 100);
  options.max_samples = 20;
  const Strings sample = prepare(rows);
  EXPECT_EQ(sample.size(), 20);
  EXPECT_EQ(data.train.rows, 20);
  std::ranges::reverse(rows);
  EXPECT_THAT(prepare(rows), testing::UnorderedElementsAreArray(sample));
  options.max_samples = 5;
  EXPECT_THAT(prepare(rows), IsSubsetOf(sample));
  options.max_samples = 20;
  options.seed = 1;
  EXPECT_THAT(prepare(rows), testing::Not(IsSubsetOf(sample)));

  options.eval_fraction = 0.5;
  prepare(rows);
  const Strings held_out = shown(data.held_out);
  EXPECT_EQ(data.train.rows + data.held_out.rows, 20);
  data.record.write(folder.path());
  options.eval_fraction = options.max_samples = 0;
  options.seed = 42;
  options.only_held_out = DataRecord::read(folder / kDataRecordFile).split;
  EXPECT_EQ(prepare(rows), held_out);
}

TEST_F(Shaping, SlicesASplit) {
  const Strings all = prepare(texts('a', 10));
  options.dataset_train_split = "train[:25%]";
  EXPECT_EQ(prepared(), Strings(all.begin(), all.begin() + 2));
  EXPECT_THAT(data.notices, IsEmpty());
  options.dataset_train_split = "train[-3:9]";
  EXPECT_THAT(prepared(), ElementsAre(all[7], all[8]));
  for (const char* split : {"train[3]", "train[:x]", "train[:101%]", "train[:", "train[20:]"}) {
    options.dataset_train_split = split;
    EXPECT_THAT(error_of([&] { prepared(); }), HasSubstr("slice")) << split;
  }
}

TEST_F(Shaping, GivesEachDataSetItsOwnOptions) {
  options.prompt_field = "q";
  options.completion_field = "a";
  add_dataset("one.jsonl", {R"({"q": "Q", "a": "A"})"});
  DatasetSource& other = add_dataset("two.jsonl", {R"({"x": "1", "y": "2"})"});
  other.prompt_template = "{{ x }}=";
  other.completion_field = "y";
  other.raw = true;
  EXPECT_THAT(prepared(), ElementsAre(exchange("Q", "A"), "1=⟦2<|end|>⟧"));
  other.weight = 0;
  EXPECT_THAT(error_of([&] { prepared(); }), HasSubstr("two.jsonl: weight is 0"));
}

TEST_F(Shaping, WeightsOnlyTheTrainingRows) {
  add_dataset("a.jsonl", texts('a', 40)).weight = 2.5;
  add_dataset("b.jsonl", texts('b', 40)).weight = 0.25;
  add_dataset("c.jsonl", texts('c', 40)).max_samples = 7;
  const Strings all = prepared();
  EXPECT_EQ(count_of(all, 'a'), 100);
  EXPECT_EQ(count_of(all, 'b'), 10);
  EXPECT_EQ(count_of(all, 'c'), 7);

  options.eval_fraction = 0.3;
  const Strings trained = prepared();
  const Strings held_out = shown(data.held_out);
  for (const std::string& row : held_out) {
    EXPECT_EQ(std::ranges::count(held_out, row) + std::ranges::count(trained, row), 1);
  }
  options.eval_fraction = 0;
  options.only_held_out = data.record.split;
  EXPECT_EQ(prepared(), held_out);
}

TEST_F(Shaping, StreamsEveryRowAsAPrompt) {
  options.system = "S";
  write_file(options.files[0],
             as_lines({turns({"Q", "A"}), "{broken", R"({"other": 1})",
                       R"({"text": "Q", "weight": 0})", R"({"question": "Q", "n": 2})"}));
  std::vector<StreamedPrompt> rows;
  const auto keep = [&](StreamedPrompt row) { rows.push_back(std::move(row)); };
  PromptStream(options).read(keep);
  ASSERT_EQ(rows.size(), 5);
  EXPECT_EQ(rows[0].prompt.dump(),
            R"({"messages":[{"role":"system","content":"S"},{"role":"user","content":"Q"}]})");
  EXPECT_TRUE(rows[1].fault && rows[1].row.is_null() && rows[1].line == 2);
  EXPECT_TRUE(rows[2].fault && rows[2].row["other"] == 1);
  EXPECT_EQ(rows[3].prompt, rows[0].prompt);
  EXPECT_EQ(rows[4].prompt, rows[0].prompt);
  rows.clear();
  options.max_samples = 1;
  PromptStream(options).read(keep);
  EXPECT_EQ(rows.size(), 1);
}

}  // namespace
}  // namespace kbit::train
