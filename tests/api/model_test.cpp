#include "kbit/model.h"

#include <cmath>
#include <thread>

#include "kbit/runtime.h"
#include "support/support.h"
#include "support/tiny_model.h"

namespace kbit {
namespace {

using testing::HasSubstr;

/// A tiny model with dummy weights, whose tokens are a start token and 93 printable characters.
class Models : public testing::Test {
 protected:
  Model load() const {
    Json vocabulary{{"<s>", 0}};
    for (char c = '!'; c < '~'; ++c) vocabulary[std::string(1, c)] = vocabulary.size();
    Json tokenizer = Json::parse(R"({
      "added_tokens": [{"id": 0, "content": "<s>", "special": true, "normalized": false}],
      "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false},
      "post_processor": {"type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}],
        "special_tokens": {"<s>": {"id": "<s>", "ids": [0], "tokens": ["<s>"]}}},
      "decoder": {"type": "ByteLevel"}, "model": {"type": "BPE", "merges": []}})");
    tokenizer["model"]["vocab"] = vocabulary;
    write_file(folder / "tokenizer.json", tokenizer.dump());
    write_file(folder / "config.json", test::tiny_config(R"({"vocab_size": 94})").dump());
    write_file(folder / "chat_template.jinja",
               "<s>{% for m in messages %}[{{ m.content }}]{% endfor %}");
    LoadOptions options;
    options.load_format = "dummy";
    return Model::load(folder.path(), options);
  }

  test::TempFolder folder;
  GenerateOptions sampled{.max_tokens = 40, .temperature = 1, .seed = 3};
};

TEST_F(Models, StreamedPiecesAddUpAndEndBeforeAStopString) {
  Model model = load();
  const Generation whole = model.generate("abc", sampled);
  EXPECT_EQ(whole.prompt_ids, (std::vector<TokenId>{0, 65, 66, 67}));
  EXPECT_EQ(whole.text, model.tokenizer().decode(whole.ids));
  EXPECT_EQ(whole.finish_reason, "length");

  // The second is a near miss at the very end, so its start is held back and must be released.
  const std::string near_miss = whole.text.substr(whole.text.size() - 2) + "~";
  for (const std::string& stop : {whole.text.substr(10, 3), near_miss}) {
    sampled.stop = {stop};
    std::string streamed;
    const Generation cut = model.generate("abc", sampled, [&](auto piece) { streamed += piece; });
    EXPECT_EQ(cut.text, whole.text.substr(0, whole.text.find(stop)));
    EXPECT_EQ(streamed, cut.text);
    EXPECT_EQ(cut.finish_reason, stop == near_miss ? "length" : "stop");
  }
}

TEST_F(Models, EitherOfTwoEndIdsStopsUnlessIgnored) {
  const std::vector<TokenId> ids = load().generate("abc", sampled).ids;
  for (const Json& ends : {Json{ids[4], ids[20]}, Json{ids[20], ids[4]}}) {
    write_file(folder / "generation_config.json", Json{{"eos_token_id", ends}}.dump());
    const Generation result = load().generate("abc", sampled);
    EXPECT_EQ(result.finish_reason, "stop");
    EXPECT_EQ(result.ids, std::vector(ids.begin(), ids.begin() + 5));
    EXPECT_EQ(result.text.size(), 4);
  }
  sampled.ignore_eos = true;
  EXPECT_EQ(load().generate("abc", sampled).ids, ids);
}

TEST_F(Models, BatchesThreadsAndChatsGetTheAnswerOfASingleCall) {
  Model model = load();
  const std::vector<std::string> prompts{"[hi]", "something-longer"};
  const std::vector<Generation> batch = model.generate_batch(prompts, sampled);
  std::string from_thread;
  std::thread other([&] { from_thread = model.generate(prompts[1], sampled).text; });
  EXPECT_EQ(model.chat(Conversation().add("user", "hi"), sampled).text, batch[0].text);
  other.join();
  EXPECT_EQ(from_thread, batch[1].text);
}

TEST_F(Models, AnInterruptedOrMisusedCallLeavesTheModelUsable) {
  Model model = load();
  const std::string expected = model.generate("abc", sampled).text;
  EXPECT_THROW(model.generate("abc", sampled, [](auto) { request_interrupt(); }), Interrupted);
  clear_interrupt();
  EXPECT_THAT(
      test::error_of([&] { model.generate("abc", sampled, [&](auto) { model.generate("x"); }); }),
      HasSubstr("callback"));
  EXPECT_EQ(model.generate("abc", sampled).text, expected);
}

TEST_F(Models, EvaluationScoresWholeWindowsAfterTheirStartToken) {
  Model model = load();
  const Evaluation result = model.evaluate("abcdefghij", {.context = 5});
  EXPECT_EQ(result.windows, 2);
  EXPECT_EQ(result.tokens, 8);
  double loss = 0;
  for (const char* window : {"abcd", "efgh"}) {
    const std::vector<TokenId> ids = model.tokenizer().encode(window);
    const std::vector<float> logits = model.logits(ids);
    for (size_t p = 0; p < 4; ++p) {
      double total = 0;
      for (size_t id = 0; id < 94; ++id) total += std::exp(logits[p * 94 + id]);
      loss += (std::log(total) - logits[p * 94 + ids[p + 1]]) / 8;
    }
  }
  EXPECT_NEAR(result.loss, loss, 1e-5);
  EXPECT_EQ(model.evaluate("ab", {.context = 5}).tokens, 2);
  EXPECT_THAT(test::error_of([&] { model.evaluate("", {.context = 5}); }), HasSubstr("too few"));
  EXPECT_THAT(test::error_of([&] { model.evaluate("ab"); }), HasSubstr("2 to 320"));
}

}  // namespace
}  // namespace kbit
