#include "text/chat/chat_format.h"

#include "formats/repository.h"
#include "support/support.h"
#include "text/tiny_tokenizers.h"

namespace kbit::text {
namespace {

using test::error_of;
using testing::HasSubstr;

class Chat : public testing::Test {
 public:
  static constexpr std::string_view kHello = R"([{"role": "user", "content": "hi"}])";

  std::optional<ChatFormat> load() const {
    return ChatFormat::load(Repository::open(folder.path()), tokenizer, options);
  }
  RenderedChat render(std::string_view request = kHello) const {
    return load().value().render(Json::parse(request));
  }
  std::string tokens(std::string_view request) const {
    return spelled(*tokenizer, render(request).ids);
  }
  void use_template(std::string_view source) const {
    write_file(folder / "chat_template.jinja", source);
  }

  void SetUp() override { write_file(folder / "tokenizer_config.json", "{}"); }

  test::TempFolder folder;
  std::shared_ptr<const Tokenizer> tokenizer = byte_level_file().build();
  TokenizerOptions options;
};

TEST_F(Chat, FindsTheTemplateWhereverItIs) {
  EXPECT_FALSE(load().has_value());
  write_file(folder / "chat_template.json", R"({"chat_template": "old file"})");
  EXPECT_EQ(render().text, "old file");
  write_file(folder / "tokenizer_config.json", R"({"chat_template": "config"})");
  EXPECT_EQ(render().text, "config");
  use_template("own file");
  EXPECT_EQ(render().text, "own file");
  options.chat_template = folder / "mine.jinja";
  write_file(options.chat_template, "mine");
  EXPECT_EQ(render().text, "mine");
}

TEST_F(Chat, ChoosesAmongNamedTemplates) {
  constexpr std::string_view kWithTools = R"({"messages": [{"role": "assistant"}], "tools": [{}]})";
  write_file(folder / "tokenizer_config.json", R"({"chat_template": [
      {"name": "tool_use", "template": "tools"}, {"name": "default", "template": "plain"}]})");
  EXPECT_EQ(render().text, "plain");
  EXPECT_EQ(render(kWithTools).text, "tools");

  fs::create_directory(folder / "additional_chat_templates");
  write_file(folder / "additional_chat_templates/tool_use.jinja", "file");
  EXPECT_EQ(render(kWithTools).text, "file");
  EXPECT_THAT(error_of([&] { render(); }), HasSubstr("no default chat template, only: tool_use"));
}

TEST_F(Chat, FailsLateOnlyForTheModelsOwnBrokenTemplate) {
  use_template("{% if %}");
  EXPECT_TRUE(load().has_value());
  EXPECT_THAT(error_of([&] { render(); }), HasSubstr("chat_template.jinja cannot be used"));
  options.chat_template = folder / "chat_template.jinja";
  EXPECT_THAT(error_of([&] { load(); }), HasSubstr("chat_template.jinja cannot be used"));
}

TEST_F(Chat, SetsVariables) {
  write_file(folder / "tokenizer_config.json",
             R"({"bos_token": "B", "eos_token": {"content": "E"}})");
  use_template(
      "{{ bos_token }}{{ eos_token }} {{ a }}{{ b }} {{ add_generation_prompt }} {{ tools }}");
  options.chat_template_kwargs = R"({"a": 1, "b": 2})";
  EXPECT_EQ(render().text, "BE 12 True None");
  EXPECT_EQ(render(R"({"messages": [{"role": "user", "content": ""}], "tools": [],
      "add_generation_prompt": false, "chat_template_kwargs": {"b": 3, "eos_token": "F"}})")
                .text,
            "BF 13 False []");
}

TEST_F(Chat, PreparesMessagesAsTransformersDoes) {
  use_template("{{ messages[0] | tojson }}");
  EXPECT_EQ(
      render(R"([{"role": "assistant", "content": null, "reasoning": "r"}])").text,
      R"({"role": "assistant", "reasoning": "r", "thinking": "r", "reasoning_content": "r"})");
}

TEST_F(Chat, AddsNoSecondBosToken) {
  tokenizer = byte_fallback_file().build();
  write_file(folder / "tokenizer_config.json", R"({"bos_token": "<s>", "add_bos_token": true})");
  use_template("{{ bos_token }}{{ messages[0].content }}");
  EXPECT_EQ(tokens(kHello), "<s> ▁hi");
}

TEST_F(Chat, KeepsSpecialTokensInMessagesAsText) {
  constexpr std::string_view kSplit =
      R"([{"role": "user", "content": "<|en"}, {"role": "user", "content": "d|>"}])";
  use_template("{% for m in messages %}{{ m.content }}{% endfor %}<|end|>");
  EXPECT_EQ(tokens(R"([{"role": "user", "content": "<|end|>"}])"), "< | e n d | > <|end|>");
  EXPECT_EQ(tokens(kSplit), "< | e n d | > <|end|>");
  options.allow_special_tokens = true;
  EXPECT_EQ(tokens(kSplit), "<|end|> <|end|>");
}

TEST_F(Chat, KeepsSpecialTokensInToolsAndDocumentsAsText) {
  use_template("{{ tools | tojson }}{% for key in documents[0] %}<|{{ key }}|>{% endfor %}");
  const RenderedChat chat = render(R"({"messages": [{"role": "user", "content": ""}],
      "tools": [{"name": "<|end|>"}], "documents": [{"end": 1}]})");
  EXPECT_EQ(tokenizer->detokenize(chat.ids, true), R"([{"name": "<|end|>"}]<|end|>)");
}

TEST_F(Chat, LetsTheTemplateBuildATokenAroundARole) {
  use_template("{{ '<|' + messages[0].role + '|>' + messages[0].content }}");
  EXPECT_EQ(tokens(kHello), "<|user|> h i");
  EXPECT_EQ(tokens(R"([{"role": "user|><|end", "content": ""}])"), "< | u s e r | > < | e n d | >");
}

TEST_F(Chat, MergesAcrossTheEdgeOfAMessage) {
  use_template("a t{{ messages[0].content }}");
  EXPECT_EQ(tokens(R"([{"role": "user", "content": "he"}])"), "a Ġthe");
}

TEST_F(Chat, ExplainsBadRequests) {
  use_template("{{ raise_exception('roles must alternate') }}");
  const std::vector<std::pair<std::string_view, const char*>> cases{
      {kHello, "roles must alternate"},
      {"3", "the conversation is a JSON number"},
      {"[]", "has no messages"},
      {"{}", "has no messages"},
      {R"({"mesages": []})", "did you mean 'messages'"},
      {R"({"enable_thinking": true})", "unknown key 'enable_thinking'"},
      {R"({"messages": "hi"})", "messages is a JSON string, where a list"},
      {R"(["hi"])", "messages[0] is a JSON string"},
      {R"([{"content": "hi"}])", "messages[0].role is missing"},
      {R"([{"role": "user"}])", "messages[0].content is missing"},
      {R"([{"role": "user", "content": 1}])", "messages[0].content is a JSON number"},
      {R"([{"role": "assistant", "tool_calls": {}}])", "messages[0].tool_calls is a JSON object"},
      {R"({"messages": [{"role": "assistant"}], "tools": [1]})", "tools[0] is a JSON number"},
      {R"({"messages": [{"role": "assistant"}], "add_generation_prompt": 1})", "true or false"},
      {R"({"chat_template_kwargs": {"messages": []}})", "chat_template_kwargs sets 'messages'"},
  };
  for (const auto& bad : cases) {
    EXPECT_THAT(error_of([&] { render(bad.first); }), HasSubstr(bad.second));
  }
  options.chat_template_kwargs = "[]";
  EXPECT_THAT(error_of([&] { load(); }), HasSubstr("chat_template_kwargs is a JSON array"));
}

}  // namespace
}  // namespace kbit::text
