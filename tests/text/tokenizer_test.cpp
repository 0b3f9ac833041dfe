#include "text/tokenizer/tokenizer.h"

#include <array>

#include "formats/repository.h"
#include "support/support.h"
#include "text/tiny_tokenizers.h"

namespace kbit::text {
namespace {

using test::error_of;
using testing::HasSubstr;

void expect_tokens(const TinyFile& file, std::string_view text, std::string_view expected) {
  const auto tokenizer = file.build();
  EXPECT_EQ(spelled(*tokenizer, tokenizer->encode(text, true)), expected) << text;
}

std::string pieces_of(const PreTokenizer& step, std::string_view text) {
  std::string pieces;
  step({text}, [&](Piece piece) { pieces.append("[").append(piece.text).append("]"); });
  return pieces;
}

TEST(Tokenizer, MergesLowestRankFirstThenLeftmost) {
  expect_tokens(byte_level_file(), "abc", "a bc");
  expect_tokens(byte_level_file(), "aaaaa", "aa aa a");
  expect_tokens(byte_level_file(), "he the", "he Ġthe");
  expect_tokens(byte_level_file().set("/model/merges", R"([["a", "b"], ["b", "c"]])"), "abc",
                "ab c");
}

TEST(Tokenizer, SplitsLikeGpt2) {
  expect_tokens(byte_level_file(), "he's   the\n123", "he 's ĠĠ Ġthe Ċ 123");
  expect_tokens(byte_level_file(), "é\x7F\u00AD", "Ã © ġ Â Ń");
  expect_tokens(byte_level_file(), "", "");
  expect_tokens(byte_level_file().set("/pre_tokenizer/add_prefix_space", "true"), "the<|end|> the",
                "Ġthe <|end|> Ġthe");
}

TEST(Tokenizer, SplitsDigits) {
  TinyFile file = byte_level_file().set("/pre_tokenizer", R"({"type": "Sequence", "pretokenizers": [
      {"type": "Digits", "individual_digits": true},
      {"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true}]})");
  expect_tokens(file, "a  123", "a ĠĠ 1 2 3");
  expect_tokens(file.set("/pre_tokenizer/pretokenizers/0/individual_digits", "false"), "a  123",
                "a ĠĠ 123");
}

TEST(Tokenizer, TakesWholeWordsIfMergesAreIgnored) {
  TinyFile file = byte_level_file().token("abc");
  expect_tokens(file, "abc", "a bc");
  expect_tokens(file.set("/model/ignore_merges", "true"), "abc", "abc");
}

TEST(Tokenizer, ComposesUnderNfc) {
  expect_tokens(byte_level_file().set("/normalizer", R"({"type": "NFC"})"), "he\u0301e", "h Ã © e");
}

TEST(Tokenizer, PrependsToEverySegment) {
  expect_tokens(byte_fallback_file(), "hi hi</s>hi", "<s> ▁hi ▁hi </s> ▁hi");
  expect_tokens(byte_fallback_file(), " hi", "<s> ▁ ▁hi");
  expect_tokens(byte_fallback_file(), "", "<s>");
  EXPECT_EQ(byte_fallback_file().build()->encode("", false), Ids{});
}

TEST(Tokenizer, FollowsMetaspacesScheme) {
  TinyFile file =
      byte_fallback_file()
          .set("/normalizer", "null")
          .set(
              "/pre_tokenizer",
              R"({"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false})");
  expect_tokens(file, "hi  </s>hi", "<s> ▁hi ▁▁ </s> hi");
  expect_tokens(file, " hi", "<s> ▁hi");
  expect_tokens(file.set("/pre_tokenizer/prepend_scheme", R"("always")"), "</s>hi", "<s> </s> ▁hi");
  expect_tokens(file.set("/pre_tokenizer/prepend_scheme", R"("never")"), "hi", "<s> hi");
  expect_tokens(file.set("/pre_tokenizer/split", "true"), "hi  ", "<s> hi ▁ ▁");
}

TEST(Tokenizer, HandlesUnknownCharacters) {
  TinyFile file = byte_fallback_file();
  expect_tokens(file, "éxh", "<s> ▁ <0xC3> <0xA9> <0x78> h");
  expect_tokens(file.set("/model/byte_fallback", "false"), "éxh", "<s> ▁ <unk> h");
  expect_tokens(file.set("/model/fuse_unk", "false"), "éxh", "<s> ▁ <unk> <unk> h");
  expect_tokens(file.set("/model/unk_token", "null"), "éxh", "<s> ▁ h");
}

TEST(Tokenizer, HonoursTheFlagsOfAddedTokens) {
  expect_tokens(byte_level_file().added("xy").added("xyz").added("wx"), "xyz wxyz", "xyz Ġ wx y z");
  expect_tokens(byte_level_file().added("<l>", {"lstrip"}), "a\u00A0 <l> b", "a <l> Ġ b");
  expect_tokens(byte_level_file().added("<r>", {"rstrip"}), "a <r> \nb", "a Ġ <r> b");
  expect_tokens(byte_level_file().added("xy", {"single_word"}), "xy,xy_ éxy",
                "xy , x y _ Ġ Ã © x y");
  expect_tokens(byte_fallback_file().added("<n>", {"normalized"}), "<n>hi<n>",
                "<s> ▁<n> hi <0x3C> <0x6E> <0x3E>");
}

TEST(Tokenizer, EncodesALongRunWithoutSpaces) {
  // Quadratic merging would not come to an end.
  const auto tokenizer = byte_level_file().build();
  EXPECT_TRUE(tokenizer->encode(std::string(400'000, 'a'), false) ==
              Ids(200'000, *tokenizer->id_of("aa")));
}

TEST(Tokenizer, RefusesInvalidUtf8) {
  EXPECT_THAT(error_of([] { byte_level_file().build()->encode("ab\xE2\x82", true); }),
              HasSubstr("byte 0xE2 at offset 2"));
}

TEST(Tokenizer, RoundTrips) {
  for (const TinyFile& file : {byte_level_file(), byte_fallback_file()}) {
    const auto tokenizer = file.build();
    for (const char* text : {"hi the", "  hi ", "你好 🙂\n", ""}) {
      EXPECT_EQ(tokenizer->detokenize(tokenizer->encode(text, true), true), text);
    }
  }
}

TEST(Tokenizer, DetokenizesSpecialAndMissingIds) {
  const auto tokenizer = byte_level_file().added("<think> 好").build();
  const Ids ids{'a', 266, -1, 268, tokenizer->size(), 'b'};
  EXPECT_EQ(tokenizer->size(), 269);
  EXPECT_EQ(tokenizer->detokenize(ids, true), "a<think> 好b");
  EXPECT_EQ(tokenizer->detokenize(ids, false), "a<|end|><think> 好b");
}

TEST(Tokenizer, DetokenizesWithMetaspaceOrNoDecoder) {
  const Ids ids{263, 263};
  TinyFile file = byte_fallback_file();
  EXPECT_EQ(file.set("/decoder", R"({"type": "Metaspace", "replacement": "▁"})")
                .build()
                ->detokenize(ids, true),
            "hi hi");
  EXPECT_EQ(file.set("/decoder", "null").build()->detokenize(ids, true), "▁hi ▁hi");
}

TEST(Tokenizer, PutsIdsAroundAText) {
  TinyFile file =
      byte_fallback_file()
          .set("/post_processor/single/2", R"({"SpecialToken": {"id": "end", "type_id": 0}})")
          .set("/post_processor/special_tokens/end",
               R"({"id": "end", "ids": [2], "tokens": ["</s>"]})");
  expect_tokens(file, "hi", "<s> ▁hi </s>");
  const auto tokenizer = file.build();
  EXPECT_EQ(Ids(tokenizer->start_ids().begin(), tokenizer->start_ids().end()), Ids{1});
}

TEST(Tokenizer, GuardsAnySpecialTokenThatTouchesUntrustedText) {
  const auto tokenizer = byte_level_file().added("<t>").build();
  const auto guarded = [&](std::string_view text, const std::vector<ByteRange>& untrusted) {
    return spelled(*tokenizer, tokenizer->encode_guarded(text, untrusted));
  };
  EXPECT_EQ(guarded("a<|end|>b", {{0, 1}, {8, 9}}), "a <|end|> b");
  EXPECT_EQ(guarded("<|end|><|end|>", {{6, 7}}), "< | e n d | > <|end|>");
  EXPECT_EQ(guarded("<|end|><|end|>", {{7, 8}}), "<|end|> < | e n d | >");
  EXPECT_EQ(guarded("<t>", {{0, 3}}), "<t>");
}

TEST(Tokenizer, GuardsThroughNormalization) {
  const auto tokenizer = byte_level_file()
                             .added("<n>", {"special", "normalized"})
                             .set("/normalizer", R"({"type": "NFKC"})")
                             .build();
  // Full-width brackets become plain ones, and shorter.
  const std::vector<ByteRange> untrusted{{10, 17}};
  EXPECT_EQ(spelled(*tokenizer, tokenizer->encode_guarded("<|end|><n>＜n＞<n>", untrusted)),
            "<|end|> <n> < n > <n>");
}

TEST(Tokenizer, GuardsAgainstMergesThatSpellASpecialToken) {
  const auto tokenizer =
      byte_level_file().added("ab", {"special"}).set("/model/ignore_merges", "true").build();
  const std::vector<ByteRange> untrusted{{0, 2}};
  EXPECT_EQ(tokenizer->encode_guarded("ab", untrusted), (Ids{'a', 'b'}));
}

TEST(Tokenizer, FindsMergesBesideAVeryLongToken) {
  Vocabulary vocabulary(3);
  for (const size_t length : {1, 2, 4'000'000})
    ASSERT_TRUE(vocabulary.add(std::string(length, 'a'), vocabulary.count()));
  EXPECT_EQ(all_merges(vocabulary).size(), 1);
}

TEST(Tokenizer, RefusesStepsThatWouldExhaustTheStackOrTheMemory) {
  const auto failure = [](const char* part, const char* key, size_t count, const char* step) {
    TinyFile file = byte_fallback_file();
    file.json[part]["type"] = "Sequence";
    file.json[part][key] = Json::array_t(count, Json::parse(step));
    return error_of([&] { file.build(); });
  };
  const char* doubling = R"({"type": "Replace", "pattern": {"String": "h"}, "content": "hh"})";
  EXPECT_THAT(failure("normalizer", "normalizers", 40, doubling), HasSubstr("times longer"));
  EXPECT_THAT(failure("decoder", "decoders", 40, doubling), HasSubstr("times longer"));
  EXPECT_THAT(failure("pre_tokenizer", "pretokenizers", 40, R"({"type": "ByteLevel"})"),
              HasSubstr("times longer"));
  EXPECT_THAT(failure("pre_tokenizer", "pretokenizers", 201, R"({"type": "Digits"})"),
              HasSubstr("pre_tokenizer has more than 200 steps"));

  TinyFile file = byte_fallback_file();
  file.json["post_processor"]["special_tokens"]["<s>"]["ids"] = Ids(1001, 1);
  EXPECT_THAT(error_of([&] { file.build(); }), HasSubstr("adds more than 1000 tokens"));
}

TEST(Tokenizer, NamesWhatItRefuses) {
  const std::vector<std::array<const char*, 3>> cases{
      {"/model/type", R"("Unigram")", R"(model.type is "Unigram", which kbit does not implement)"},
      {"/model/dropout", "0.5", "model.dropout is 0.5"},
      {"/model/end_of_word_suffix", R"("</w>")", "model.end_of_word_suffix"},
      {"/normalizer/normalizers/1/type", R"("Nmt")", R"(normalizers[1].type is "Nmt")"},
      {"/pre_tokenizer/type", R"("Whitespace")", R"(pre_tokenizer.type is "Whitespace")"},
      {"/post_processor/type", R"("BertProcessing")", "BertProcessing"},
      {"/post_processor/single", "[]", "post_processor.single"},
      {"/decoder/type", R"("WordPiece")", "WordPiece"},
      {"/decoder/decoders/0/type", R"("Fuse")", "at that place"},
      {"/decoder/decoders/3/stop", "1", "decoders[3].stop is 1"},
      {"/normalizer/normalizers/1/pattern", R"({"Regex": "(a"})", "'(a' is malformed"},
      {"/model/vocab", "[]", "model.vocab is not an object"},
      {"/model/vocab/h", "-1", "gives 'h' the id -1"},
      {"/model/vocab/h", "0", "'h' or the id 0 twice"},
      {"/model/merges/1", R"("h h")", "model.merges[1] needs the token 'hh'"},
      {"/model/merges/1", R"(["h"])", "model.merges[1] is not a pair"},
      {"/model/unk_token", R"("?")", "model.unk_token is '?'"},
      {"/added_tokens/0/content", R"("")", "added_tokens[0].content is empty"},
      {"/model", "null", "model is missing"},
  };
  for (const auto& [pointer, value, message] : cases) {
    const TinyFile file = byte_fallback_file().set(pointer, value);
    EXPECT_THAT(error_of([&] { file.build(); }), HasSubstr(message));
  }
  EXPECT_THAT(error_of([] { Tokenizer::from_json(R"({"model": {)"); }),
              HasSubstr("not valid JSON"));
}

TEST(Tokenizer, LoadsTheTokensOfItsConfig) {
  const test::TempFolder folder;
  const auto load = [&] { return Tokenizer::load(Repository::open(folder.path())); };
  write_file(folder / "tokenizer_config.json", R"({"eos_token": {"content": "<|end|>"},
      "add_bos_token": true, "pad_token": null, "additional_special_tokens": ["<more>"],
      "added_tokens_decoder": {"268": {"content": "<new>", "rstrip": true}}})");
  EXPECT_THAT(error_of(load), HasSubstr("has no tokenizer.json"));

  write_file(folder / "tokenizer.json", byte_level_file().json.dump());
  EXPECT_EQ(load()->eos_id(), 266);
  EXPECT_EQ(load()->encode("<new> <more>", true), (Ids{268, 269}));
  EXPECT_EQ(load()->detokenize(Ids{266, 268, 269}, true), "<new>");

  write_file(folder / "tokenizer_config.json", "{}");
  EXPECT_EQ(load()->eos_id(), std::nullopt);
  write_file(folder / "special_tokens_map.json", R"({"eos_token": "<|user|>"})");
  EXPECT_EQ(load()->eos_id(), 267);
  write_file(folder / "special_tokens_map.json", R"({"eos_token": 2})");
  EXPECT_THAT(error_of(load), HasSubstr("eos_token is not a string"));
}

TEST(PreTokenizer, TreatsDelimitersAsAsked) {
  using enum Delimiter;
  const auto split = [](Delimiter delimiter, bool invert = false) {
    return pieces_of(split_pre_tokenizer(Pattern::literal("-"), delimiter, invert), "-a--b-");
  };
  EXPECT_EQ(split(removed), "[a][b]");
  EXPECT_EQ(split(removed, true), "[-][-][-][-]");
  EXPECT_EQ(split(isolated), "[-][a][-][-][b][-]");
  EXPECT_EQ(split(merged_with_previous), "[-][a-][-][b-]");
  EXPECT_EQ(split(merged_with_next), "[-a][-][-b][-]");
  EXPECT_EQ(split(contiguous), "[-][a][--][b][-]");
  EXPECT_EQ(pieces_of(split_pre_tokenizer(Pattern::regex("b*"), isolated), "éabbc"),
            "[é][a][bb][c]");
}

TEST(PreTokenizer, KnowsTheLettersOfUnicode16) {
  const PreTokenizer letters =
      split_pre_tokenizer(Pattern::regex(R"(\p{L}+)"), Delimiter::isolated);
  EXPECT_EQ(pieces_of(letters, "a\U00011F04\U00010D4A\U00010D40"),
            "[a\U00011F04\U00010D4A][\U00010D40]");
}

TEST(Unicode, NormalizesByUnicode9) {
  using enum NormalForm;
  EXPECT_EQ(to_normal_form("s\u0307\u0323\u1100\u1161\u11A7", nfc), "\u1E69\uAC00\u11A7");
  EXPECT_EQ(to_normal_form("\u1E69\uFB01", nfd), "s\u0323\u0307\uFB01");
  EXPECT_EQ(to_normal_form("\u1E69\uFB01", nfkd), "s\u0323\u0307fi");
  EXPECT_EQ(to_normal_form("e\u07FD\u0301", nfc), "e\u07FD\u0301");
}

}  // namespace
}  // namespace kbit::text
