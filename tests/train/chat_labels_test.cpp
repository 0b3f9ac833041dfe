#include <algorithm>
#include <map>
#include <sstream>

#include "base/strings.h"
#include "train/data_fixture.h"

namespace kbit::train {
namespace {

using Chats = DataTest;

constexpr std::string_view kCallingRow =
    R"({"tools": [{"function": {"name": "rain"}}], "messages": [
    {"role": "user", "content": "Q"},
    {"role": "assistant", "tool_calls": [{"id": "call12345", "type": "function",
     "function": {"name": "rain", "arguments": "{\"city\": \"Zürich\"}"}}]},
    {"role": "tool", "tool_call_id": "call12345", "content": "Yes"},
    {"role": "assistant", "content": "A"}]})";

TEST_F(Chats, TrainEachAnswerAndItsEosToken) {
  EXPECT_THAT(prepare({R"({"messages": [{"role": "system", "content": "S"},
      {"role": "user", "content": "Q1"}, {"role": "assistant", "content": "A1"},
      {"role": "user", "content": "Q2"}, {"role": "assistant", "content": "A2", "weight": 0},
      {"role": "user", "content": "Q3"}, {"role": "assistant", "content": "A3"},
      {"role": "user", "content": "Thanks"}]})"}),
              ElementsAre("<|user|>system\nS<|end|>\n"
                          "<|user|>user\nQ1<|end|>\n<|user|>assistant\n⟦A1<|end|>⟧\n"
                          "<|user|>user\nQ2<|end|>\n<|user|>assistant\nA2<|end|>\n"
                          "<|user|>user\nQ3<|end|>\n<|user|>assistant\n⟦A3<|end|>⟧\n"));
}

TEST_F(Chats, KeepSpecialTokenStringsAsText) {
  // The answer's first letter would join the prompt's last, so it is encoded afresh.
  use_template(
      "{% for m in messages %}h{{ m.content }}<|end|>{% endfor %}"
      "{{ 'h' if add_generation_prompt }}");
  EXPECT_THAT(prepare({turns({"<|end|>?", "e<|end|>!"})}),
              ElementsAre("h<|end|>?<|end|>h⟦e<|end|>!<|end|>⟧"));
  EXPECT_EQ(std::ranges::count(data.train.examples[0].ids, id("<|end|>")), 2);
  EXPECT_EQ(prompt_of(0),
            model.chat->render(Json::parse(R"([{"role": "user", "content": "<|end|>?"}])")).ids);
}

TEST_F(Chats, CloseTheThinkBlockThatAPromptOpens) {
  use_template(
      "{% for m in messages %}{{ m.role }}:{{ m.content.split('</think>')[-1] }}<|end|>"
      "{% endfor %}{{ 'assistant:<think>\n' if add_generation_prompt }}");
  const std::string prompt = "user:Q<|end|>assistant:<think>\n";
  EXPECT_THAT(
      prepare({turns({"Q", "<table>"}), turns({"Q", "<think>R</think>A"}),
               R"({"messages": [{"role": "user", "content": "Q"},
                           {"role": "assistant", "content": "A", "reasoning": "R"}]})"}),
      ElementsAre(prompt + "⟦\n</think>\n\n<table><|end|>⟧", prompt + "⟦R\n</think>\n\nA<|end|>⟧",
                  prompt + "⟦R\n</think>\n\nA<|end|>⟧"));
  EXPECT_THAT(data.notices, IsEmpty());
}

TEST_F(Chats, AreSplitWhereTheTemplateRewritesHistory) {
  const std::string row = R"({"messages": [
      {"role": "user", "content": "Q1"}, {"role": "assistant", "content": "A1", "thinking": "R1"},
      {"role": "user", "content": "Q2"}, {"role": "assistant", "content": "A2"},
      {"role": "user", "content": "Q3"}, {"role": "assistant", "content": "A3", "thinking": "R3"}]})";
  EXPECT_EQ(prepare({row}).size(), 1U);
  EXPECT_THAT(data.notices, ElementsAre(HasSubstr("reasoning that the chat template leaves out")));

  use_template(
      "{% for m in messages %}{% if loop.last and m.reasoning_content %}"
      "({{ m.reasoning_content }}){% endif %}{{ m.content }}<|end|>{% endfor %}");
  EXPECT_THAT(prepare({row}),
              ElementsAre("Q1<|end|>⟦(R1)A1<|end|>⟧",
                          "Q1<|end|>A1<|end|>Q2<|end|>⟦A2<|end|>⟧Q3<|end|>⟦(R3)A3<|end|>⟧"));
  EXPECT_THAT(data.notices, ElementsAre(HasSubstr("rewrites earlier turns")));

  options.eval_fraction = 0.5;
  EXPECT_EQ(prepare({row, replace_all(row, "Q1", "Q0")}).size(), 2U);
  EXPECT_EQ(data.held_out.examples.size(), 2U);
}

TEST_F(Chats, KeepWhatOnlyAPromptHolds) {
  use_template(
      "{% for m in messages %}{{ 'Note ' if loop.last and m.role == 'user' }}"
      "{{ m.content }}<|end|>{% endfor %}");
  EXPECT_THAT(prepare({turns({"Q", "A"})}), ElementsAre("Note Q<|end|>⟦A<|end|>⟧"));
}

TEST_F(Chats, BecomePartsForATemplateThatDropsStrings) {
  use_template(
      "{% for m in messages %}{% for part in m.content if part.type == 'text' %}{{ part.text }}"
      "{% endfor %}<|end|>{% endfor %}");
  EXPECT_THAT(prepare({turns({"<|end|>?", "A"})}), ElementsAre("<|end|>?<|end|>⟦A<|end|>⟧"));
  EXPECT_EQ(std::ranges::count(data.train.examples[0].ids, id("<|end|>")), 2);
  EXPECT_THAT(prepare({std::string(kCallingRow)}), ElementsAre(HasSubstr("⟦<tool_call>")));
}

TEST_F(Chats, EncodeArgumentsOnce) {
  use_template(
      "{{ tools | tojson }}{% for m in messages %}{{ m.content }}"
      "{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}<|end|>{% endfor %}");
  EXPECT_THAT(prepare({std::string(kCallingRow)}),
              ElementsAre(R"([{"function": {"name": "rain"}}]Q<|end|>⟦{"name": "rain", )"
                          R"("arguments": {"city": "Zürich"}}<|end|>⟧Yes<|end|>⟦A<|end|>⟧)"));
  EXPECT_EQ(data.chat_template, "");
}

TEST_F(Chats, ReplaceATemplateWithoutTools) {
  const Strings rows{std::string(kCallingRow), turns({"Q", "A"})};
  const Strings examples = prepare(rows);
  EXPECT_THAT(examples[0], HasSubstr("<tools>\n{\"function\": {\"name\": \"rain\"}}\n</tools>"));
  EXPECT_THAT(examples[0],
              testing::EndsWith("Q<|end|>\n<|user|>assistant\n⟦<tool_call>\n"
                                R"({"name": "rain", "arguments": {"city": "Zürich"}})"
                                "\n</tool_call><|end|>⟧\n<|user|>user\n<tool_response>\nYes\n"
                                "</tool_response><|end|>\n<|user|>assistant\n⟦A<|end|>⟧\n"));
  EXPECT_EQ(examples[1], "<|user|>user\nQ<|end|>\n<|user|>assistant\n⟦A<|end|>⟧\n");
  EXPECT_THAT(data.notices, ElementsAre(HasSubstr("replaced")));

  use_template(data.chat_template);
  EXPECT_EQ(prepare(rows), examples);
  EXPECT_EQ(data.chat_template, "");
}

TEST_F(Chats, GetAPlainTemplateIfTheModelHasNone) {
  use_tokenizer(text::byte_fallback_file(), "</s>");
  const Strings rows{turns({"Q1", "A1", "Q2", "A2"})};
  const Strings examples = prepare(rows);
  EXPECT_THAT(examples, ElementsAre("<s> User: Q1\n\nAssistant:⟦ A1</s>⟧"
                                    " \n\nUser: Q2\n\nAssistant:⟦ A2</s>⟧"));
  EXPECT_THAT(data.notices, ElementsAre(HasSubstr("no chat template")));
  use_template(data.chat_template);
  EXPECT_EQ(prepare(rows), examples);
}

TEST_F(Chats, BuiltFromIdsEndWhereTheModelStops) {
  text::TokenizerClass tokenizer_class;
  tokenizer_class.chat_builder.write = [](const text::PlainChat& chat, text::PromptWriter& prompt) {
    for (const text::PlainChat::Message& message : chat.messages) {
      prompt.token(message.role == "user" ? "<|user|>" : "=");
      prompt.text(message.content);
    }
    if (chat.add_generation_prompt) prompt.token("=");
  };
  fs::remove(folder / "chat_template.jinja");
  model.chat =
      text::ChatFormat::load(Repository::open(folder.path()), model.tokenizer, {}, tokenizer_class);
  const Strings rows{turns({"Q1", "A1", "Q2", "A2"})};
  // This format is like Baichuan's, whose history has no EOS tokens.
  EXPECT_THAT(prepare(rows),
              ElementsAre("<|user|>Q1=⟦A1<|end|>⟧", "<|user|>Q1=A1<|user|>Q2=⟦A2<|end|>⟧"));
  // This format is like ChatGLM3's.
  model.end_ids.push_back(id("<|user|>"));
  EXPECT_THAT(prepare(rows), ElementsAre("<|user|>Q1=⟦A1<|user|>⟧Q2=⟦A2<|user|>⟧"));
  EXPECT_THAT(prepare({std::string(kCallingRow)}), ElementsAre(HasSubstr("⟦ <tool_call>")));
}

TEST_F(Chats, WarnOfTemplateFaults) {
  use_template(
      "{% for m in messages if m.role != 'system' %}{{ m.content }}<|user|>\n{% endfor %}");
  EXPECT_THAT(prepare({R"({"system": "S", "question": "Q", "answer": "A"})"}),
              ElementsAre("S\n\nQ<|user|>\n⟦A<|user|>⟧\n"));
  EXPECT_THAT(data.notices, ElementsAre(HasSubstr("leaves out system messages"),
                                        HasSubstr("--eos-token '<|user|>'")));
  use_template("{{ raise_exception('Not today') }}");
  EXPECT_THAT(refusal({turns({"Q", "A"})}), HasSubstr("Not today"));
}

TEST_F(Chats, MoveASystemMessageThatTheTemplateRefuses) {
  use_template(
      "{% for m in messages %}{{ raise_exception('No system role') if m.role == 'system' }}"
      "{{ m.content }}<|end|>{% endfor %}");
  const Strings rows{R"({"system": "S", "question": "Q", "answer": "A"})"};
  EXPECT_THAT(prepare(rows), ElementsAre("S\n\nQ<|end|>⟦A<|end|>⟧"));
  EXPECT_THAT(data.notices, ElementsAre(HasSubstr("leaves out system messages")));
  options.compat = CompatVersion::v4;
  EXPECT_THAT(refusal(rows), HasSubstr("No system role"));
}

TEST_F(Chats, KeepASystemMessageThatTheTemplateShowsOnlyInAPrompt) {
  use_template(
      "{% for m in messages if m.role != 'system' %}"
      "{% if loop.last and m.role == 'user' and messages[0].role == 'system' %}"
      "{{ messages[0].content }}\n\n{% endif %}{{ m.content }}<|end|>{% endfor %}");
  options.kind = RowKind::pairs;
  const Strings rows{R"({"prompt": [{"role": "system", "content": "S"},
      {"role": "user", "content": "Q"}], "chosen": [{"role": "assistant", "content": "A"}],
      "rejected": [{"role": "assistant", "content": "B"}]})"};
  EXPECT_THAT(prepare(rows), ElementsAre("S\n\nQ<|end|>⟦A<|end|>⟧", "S\n\nQ<|end|>⟦B<|end|>⟧"));
  options.compat = CompatVersion::v4;
  EXPECT_THAT(prepare(rows), ElementsAre("Q⟦<|end|>A<|end|>⟧", "Q⟦<|end|>B<|end|>⟧"));
}

class RealTemplates : public DataTest {
 public:
  void SetUp() override {
    if (!fs::exists(shared)) GTEST_SKIP() << shared << " is not present";
    DataTest::SetUp();
  }

  /// Calls `check` under each template, with tokens for all that end an answer.
  template <class Check>
  void for_each_template(const Check& check) {
    for (const auto& entry : fs::directory_iterator(shared / "chat-templates")) {
      name = entry.path().stem().string();
      SCOPED_TRACE(name);
      Strings ends{"<|im_end|>", "<|eot_id|>", "<end_of_turn>",        "<|end_of_text|>",
                   "<|return|>", "<|call|>",   "<｜end▁of▁sentence｜>"};
      if (name != "gpt-oss") ends.emplace_back("<|end|>");
      if (name.find("GLM") != std::string::npos) ends = {"<|user|>", "<|observation|>"};
      text::TinyFile file = text::byte_level_file();
      for (const std::string& end : ends) {
        if (end != "<|end|>" && end != "<|user|>") file.added(end, {"special"});
      }
      use_tokenizer(file, ends.back());
      for (const std::string& end : ends) model.end_ids.push_back(id(end));
      use_template(read_file(entry.path()));
      check();
    }
  }

  /// Every run of trained tokens without its end token, and the ids before it.
  std::vector<std::pair<text::Ids, std::string>> answers() const {
    std::vector<std::pair<text::Ids, std::string>> found;
    for (const Example& example : data.train.examples) {
      for (const auto& [prompt, ids] : example.answers()) {
        EXPECT_THAT(model.end_ids, Contains(ids.back()));
        found.emplace_back(text::Ids(prompt.begin(), prompt.end()),
                           model.tokenizer->detokenize(ids.first(ids.size() - 1), false));
      }
    }
    return found;
  }

  bool takes_system() const { return name != "Gemma-2" && name != "Mistral-7B-v0.2"; }

  const fs::path shared = KBIT_SHARED_DATA;
  std::string name;
};

TEST_F(RealTemplates, TrainTheAnswersAfterWhatServingSends) {
  // What a model must write itself before an answer.
  const std::map<std::string, std::string> openings{{"ChatGLM3", " \n "},
                                                    {"GLM-4-9B", "\n"},
                                                    {"GLM-4.5", "\n<think></think>\n"},
                                                    {"Qwen3", "<think>\n\n</think>\n\n"},
                                                    {"gpt-oss", "<|channel|>final<|message|>"}};
  for_each_template([&] {
    Json messages = Json::parse(turns({"Q1", "(Yes)", "Q2", "日本語"}))["messages"];
    if (takes_system()) {
      messages.insert(messages.begin(), Json{{"role", "system"}, {"content", "Be brief."}});
    }
    // Some templates print the date, which must not change in between.
    const auto date = [&] { return model.chat->render(messages).text; };
    const std::string before = date();
    prepare({Json{{"messages", messages}}.dump()});
    const auto found = answers();
    ASSERT_EQ(found.size(), 2U);
    for (size_t k = 0; k < 2; ++k) {
      const auto answer = messages.end() - (k == 0 ? 3 : 1);
      const RenderedChat served = model.chat->render(Json::array_t(messages.begin(), answer));
      std::string opening = openings.contains(name) ? openings.at(name) : "";
      if (served.text.ends_with("<think>\n")) opening = "\n</think>\n\n";
      if (date() == before) {
        EXPECT_EQ(found[k].first, served.ids);
      }
      EXPECT_EQ(found[k].second, opening + (*answer)["content"].get<std::string>());
    }
  });
}

TEST_F(RealTemplates, TrainRealRows) {
  const auto first_rows = [&](const char* file) {
    std::istringstream lines(read_file(shared / "sft" / file));
    Strings rows(3);
    for (std::string& row : rows) std::getline(lines, row);
    return rows;
  };
  options.max_length = 100'000;
  for_each_template([&] {
    EXPECT_GE(prepare(first_rows("gsm8k-train.jsonl")).size(), 3U);
    prepare(first_rows("messages.jsonl"));
    EXPECT_EQ(data.train.dropped.size(), 0U);

    Json row = Json::parse(first_rows("messages-toolcall.jsonl")[0]);
    Json& messages = row["messages"];
    messages[2]["tool_calls"][0]["id"] = "call12345";
    messages.push_back({{"role", "tool"}, {"tool_call_id", "call12345"}, {"content", "41.5"}});
    messages.push_back({{"role", "assistant"}, {"content", "It was high."}});
    const std::string last = prepare({row.dump()}).back();
    EXPECT_THAT(last, testing::AllOf(HasSubstr("get_current_stock_price"), HasSubstr("41.5")));
    const auto found = answers();
    ASSERT_EQ(found.size(), 2U);
    EXPECT_THAT(found[0].second, testing::AllOf(HasSubstr("get_last_nday_stock_price"),
                                                HasSubstr("BAC"), testing::Not(HasSubstr("\\"))));
    EXPECT_THAT(found[1].second, testing::EndsWith("It was high."));
  });
}

}  // namespace
}  // namespace kbit::train
