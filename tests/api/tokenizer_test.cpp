#include "kbit/tokenizer.h"

#include <random>
#include <sstream>

#include <fmt/format.h>

#include "base/utf8.h"
#include "support/support.h"

namespace kbit {
namespace {

using TokenIds = std::vector<TokenId>;

/// Characters of every length, but not "▁", which SentencePiece decodes as a space.
std::string random_unicode() {
  std::mt19937 random(1);
  std::string text;
  for (int i = 0; i < 20'000; ++i) {
    const char32_t code = random() % std::array{0x21, 0x80, 0x800, 0x10000, 0x110000}[random() % 5];
    if (code != 0x2581 && (code < 0xD800 || code > 0xDFFF)) utf8::append(text, code);
  }
  return text;
}

class TokenizerFiles : public testing::Test {
 protected:
  Tokenizer load() const { return Tokenizer::load(folder.path()); }
  std::string refusal() const {
    return test::error_of([&] { load(); });
  }
  void use_class(std::string_view name) const {
    write_file(folder / "tokenizer_config.json",
               fmt::format(R"({{"tokenizer_class": "{}"}})", name));
  }

  test::TempFolder folder;
};

TEST_F(TokenizerFiles, AnUnknownClassIsRefusedByName) {
  write_file(folder / "tokenizer.model", "x");
  EXPECT_THAT(refusal(), testing::HasSubstr("no config names"));
  use_class("InternLM2Tokenizer");
  EXPECT_THAT(refusal(), testing::HasSubstr("does not know the tokenizer of InternLM2Tokenizer"));
}

TEST_F(TokenizerFiles, ASentencePieceModelThatIsCutShortOrChangedNeverCrashes) {
  use_class("LlamaTokenizer");
  std::string model;
  for (const std::string piece : {"<unk>", "<s>", "</s>", "▁", "a", "▁a"}) {
    const char size = static_cast<char>(piece.size());
    model += std::string{'\x0A', static_cast<char>(size + 2), '\x0A', size} + piece;
  }
  model += "\x12\x02\x18\x02";
  write_file(folder / "tokenizer.model", model);
  EXPECT_EQ(load().encode("a aa"), (TokenIds{1, 5, 5, 4}));

  for (size_t at = 0; at < model.size(); ++at) {
    write_file(folder / "tokenizer.model", model.substr(0, at));
    EXPECT_THAT(refusal(), testing::HasSubstr("tokenizer.model")) << at;
    write_file(folder / "tokenizer.model", std::string(model).replace(at, 1, "\xFF"));
    EXPECT_THAT(refusal(), testing::HasSubstr("tokenizer.model")) << at;
  }
}

TEST_F(TokenizerFiles, TiktokenDecodesWhatItEncodesAndNamesABadLine) {
  use_class("ChatGLM4Tokenizer");
  constexpr std::string_view kDigits =
      "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  std::string lines;
  for (int byte = 0; byte < 256; ++byte) {
    lines += fmt::format("{}{}== {}\r\n", kDigits[byte / 4], kDigits[byte % 4 * 16], byte);
  }
  write_file(folder / "tokenizer.model", lines + "YWI= 256");
  EXPECT_EQ(load().encode("abc"), (TokenIds{259, 261, 256, 'c'}));
  EXPECT_TRUE(load().decode(load().encode(random_unicode())) == random_unicode());

  for (const char* line : {"YWI=", "YWI= 5", "YQ== 256", "Y!I= 256", "YWI= -1", "YWI= 9999999"}) {
    write_file(folder / "tokenizer.model", lines + line);
    EXPECT_THAT(refusal(), testing::HasSubstr("tokenizer.model, line 257 is not")) << line;
  }
  write_file(folder / "tokenizer.model", lines.substr(0, lines.rfind("/w==")));
  EXPECT_THAT(refusal(), testing::HasSubstr("the byte 0xFF has no token"));
}

TEST_F(TokenizerFiles, VocabAndMergesDecodeAndNameABadLine) {
  use_class("GPT2Tokenizer");
  write_file(folder / "vocab.json", R"({"#": 0, "Ġ": 1, "##": 2})");
  EXPECT_THAT(refusal(), testing::HasSubstr("merges.txt does not exist"));
  write_file(folder / "merges.txt", "#version: 0.2\n# #\n");
  EXPECT_EQ(load().encode(" ###<|endoftext|>"), (TokenIds{1, 2, 0, 3}));
  EXPECT_EQ(load().decode(TokenIds{1, 2, 0, 3, 4}), " ###");
  write_file(folder / "merges.txt", "# #\n## #\n");
  EXPECT_THAT(refusal(), testing::HasSubstr("merges.txt, line 2 is not"));
}

/// Tokenizers and reference ids by other authors.
class RealTokenizers : public TokenizerFiles {
 protected:
  void SetUp() override {
    if (!fs::exists(data)) GTEST_SKIP() << "the outside tokenizers are not present";
  }

  Tokenizer only_sentencepiece_of_llama() const {
    fs::copy(data / "tokenizers/llama-2/tokenizer.model", folder.path());
    fs::copy(data / "tokenizers/tinyllama-chat/tokenizer_config.json", folder.path());
    return load();
  }
  Tokenizer real(const char* name) const { return Tokenizer::load(data / "tokenizers" / name); }

  void expect_ids(const Tokenizer& tokenizer, const char* file) const {
    constexpr std::string_view kEnd = "\n__ggml_vocab_test__\n";
    std::string inputs = read_file(data / "tokenizers/expected/inputs.txt");
    std::istringstream lines(read_file(data / "tokenizers/expected" / file));
    for (std::string line; std::getline(lines, line);) {
      const std::string text = inputs.substr(0, inputs.find(kEnd));
      inputs.erase(0, text.size() + kEnd.size());
      std::istringstream numbers(line);
      EXPECT_EQ(tokenizer.encode(text, false), TokenIds(std::istream_iterator<int>(numbers), {}))
          << text;
    }
    EXPECT_EQ(inputs, "");
  }

  const fs::path data = KBIT_SHARED_DATA;
};

TEST_F(RealTokenizers, GiveTheReferenceIds) {
  expect_ids(real("llama-2"), "llama-2.ids.txt");
  expect_ids(real("phi-3-mini"), "llama-2.ids.txt");
  expect_ids(only_sentencepiece_of_llama(), "llama-2.ids.txt");

  // Without its added tokens, Phi-2's tokenizer is GPT-2's.
  std::string json = read_file(data / "tokenizers/phi-2/tokenizer.json");
  write_file(folder / "tokenizer.json", json.insert(json.find("added_tokens"), "no_"));
  fs::remove(folder / "tokenizer_config.json");
  expect_ids(load(), "gpt-2.ids.txt");
}

TEST_F(RealTokenizers, DecodeWhatTheyEncode) {
  const std::string text = read_file(data / "text/wikitext-2-test.txt") + random_unicode();
  for (const Tokenizer& tokenizer :
       {real("llama-2"), real("phi-3-mini"), real("phi-2"), real("baichuan2"), real("chatglm3"),
        only_sentencepiece_of_llama()}) {
    std::vector<TokenId> ids = tokenizer.encode(text);
    ids.push_back(200'000);
    EXPECT_TRUE(tokenizer.decode(ids) == text);
  }
}

}  // namespace
}  // namespace kbit
