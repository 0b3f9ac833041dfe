#include <random>

#include "base/utf8.h"
#include "support/support.h"
#include "text/output/stop_strings.h"
#include "text/output/stream_detokenizer.h"
#include "text/tiny_tokenizers.h"

namespace kbit::text {
namespace {

using test::error_of;
using testing::HasSubstr;

/// What `stream` gives for each item, and then at the end.
template <class Stream, class Items>
Strings streamed(Stream stream, const Items& items) {
  Strings pieces;
  pieces.reserve(items.size() + 1);
  for (const auto& item : items) pieces.push_back(stream.push(item));
  pieces.push_back(stream.finish());
  return pieces;
}

TEST(StreamDetokenizer, HoldsBackPartsOfCharacters) {
  const Ids bytes{'a', 0xE5, 0xA5, 0xBD, 0xF0, 0x9F, 0x99, 0x82, 0xF0, 0x9F};
  Strings expected{"a", "", "", "好", "", "", "", "🙂", "", "", "\uFFFD"};
  EXPECT_EQ(streamed(StreamDetokenizer(byte_level_file().build()), bytes), expected);

  Ids fallback = bytes;
  for (TokenId& id : fallback) id += 3;
  expected.back() = "\uFFFD\uFFFD";
  EXPECT_EQ(streamed(StreamDetokenizer(byte_fallback_file().build()), fallback), expected);
}

TEST(StreamDetokenizer, StripsASpaceOnlyAtTheStartOfTheText) {
  const auto tokenizer = byte_fallback_file().build();
  const TokenId hi = *tokenizer->id_of("▁hi");
  const auto after = [&](const Ids& prompt) {
    return streamed(StreamDetokenizer(tokenizer, prompt), Ids{hi, hi});
  };
  EXPECT_EQ(after({}), (Strings{"hi", " hi", ""}));
  EXPECT_EQ(after({1}), (Strings{"hi", " hi", ""}));
  EXPECT_EQ(after({1, hi}), (Strings{" hi", " hi", ""}));
  EXPECT_EQ(after({1, 0xE5 + 3}), (Strings{" hi", " hi", ""}));
}

TEST(StreamDetokenizer, ShowsSpecialTokensIfAsked) {
  const auto tokenizer = byte_level_file().build();
  EXPECT_EQ(StreamDetokenizer(tokenizer).push(266), "");
  EXPECT_EQ(StreamDetokenizer(tokenizer, {}, false).push(266), "<|end|>");
}

TEST(StreamDetokenizer, GivesValidPiecesThatAddUpForAnyIds) {
  std::mt19937 random(1);
  for (const TinyFile& file : {byte_level_file(), byte_fallback_file()}) {
    const auto tokenizer = file.build();
    Ids ids(5000);
    for (TokenId& id : ids) id = static_cast<TokenId>(random() % 280);
    std::string text;
    for (const std::string& piece : streamed(StreamDetokenizer(tokenizer), ids)) {
      ASSERT_EQ(utf8::find_invalid(piece), std::string::npos);
      text += piece;
    }
    EXPECT_EQ(text, tokenizer->detokenize(ids, true));
  }
}

TEST(StopStrings, SendsNoneOfAStopStringThatSpansPieces) {
  EXPECT_EQ(streamed(StopStrings({"\nUser:"}), Strings{"Hi\n", "Us", "er: more", "later"}),
            (Strings{"Hi", "", "", "", ""}));
}

TEST(StopStrings, ReleasesANearMiss) {
  StopStrings stops({"好的。"});
  EXPECT_EQ(stops.push("你好"), "你");
  EXPECT_EQ(stops.push("的，好"), "好的，");
  EXPECT_EQ(stops.finish(), "好");
  EXPECT_FALSE(stops.stopped());
}

TEST(StopStrings, AgreesWithAPlainSearchForAnyChunking) {
  std::mt19937 random(2);
  const auto word = [&](size_t length) {
    std::string letters;
    while (letters.size() < length) letters += "ab"[random() % 2];
    return letters;
  };
  for (int trial = 0; trial < 2000; ++trial) {
    const Strings targets{word(3 + random() % 5), word(3 + random() % 5)};
    StopStrings stops(targets);
    std::string text;
    std::string sent;
    for (int i = 0; i < 8; ++i) {
      const std::string piece = word(random() % 5);
      text += piece;
      sent += stops.push(piece);
    }
    // The match that ends first wins, and of two such the longer.
    std::pair<size_t, size_t> end_and_begin{std::string::npos, std::string::npos};
    for (const std::string& target : targets) {
      const size_t at = text.find(target);
      if (at != std::string::npos)
        end_and_begin = std::min(end_and_begin, {at + target.size(), at});
    }
    ASSERT_EQ(stops.stopped(), end_and_begin.first != std::string::npos);
    ASSERT_EQ(sent + stops.finish(), text.substr(0, end_and_begin.second));
  }
}

TEST(StopStrings, RefusesBadStrings) {
  EXPECT_THAT(error_of([] { return StopStrings({"a", ""}); }), HasSubstr("a stop string is empty"));
  EXPECT_THAT(error_of([] { return StopStrings({"\xA5"}); }), HasSubstr("not valid UTF-8"));
}

}  // namespace
}  // namespace kbit::text
