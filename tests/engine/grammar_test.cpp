
#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include "base/random.h"
#include "engine/grammar/json_schema.h"
#include "engine/grammar/matcher.h"
#include "support/support.h"
#include "text/tiny_tokenizers.h"

namespace kbit::grammar {
namespace {

Grammar grammar_of(std::string_view schema, Reservation memory = {}) {
  return schema_grammar(parse_json(schema, "the schema"), std::move(memory));
}

TEST(Grammar, ARangeHoldsExactlyItsNumbers) {
  Random random(0);
  for (int round = 0; round < 20; ++round) {
    const double low = static_cast<double>(random.below(2400) - 1200) / 100;
    const double high = low + static_cast<double>(1 + random.below(1500)) / 100;
    const Grammar grammar = grammar_of(
        fmt::format(R"({{"type": "number", "exclusiveMinimum": {}, "maximum": {}}})", low, high));
    Matcher matcher(grammar);
    for (int count = -1300; count < 2800; ++count) {
      const double value = count / 100.0;
      for (const std::string& text : {fmt::format("{}", value), fmt::format("{:.3f}", value)})
        ASSERT_EQ(matcher.would_end_with(text), value > low && value <= high) << text;
    }
  }
}

TEST(Grammar, AStringHoldsOnlyValidCharacters) {
  const Grammar grammar = grammar_of(R"({"type": "string", "maxLength": 2})");
  Matcher matcher(grammar);
  for (const char* text : {"", "é🙂", "\\n\\\"", "\\u0001", "\xED\x9F\xBF", "\xF4\x8F\xBF\xBF"})
    EXPECT_TRUE(matcher.would_end_with(fmt::format("\"{}\"", text))) << text;
  for (const char* text : {"abc", "\n", "\"", "\\x", "\\ud800", "\xC0\x80", "\xE0\x9F\xBF", "\xC3",
                           "\xED\xA0\x80", "\xF4\x90\x80\x80"}) {
    EXPECT_FALSE(matcher.would_end_with(fmt::format("\"{}\"", text))) << text;
  }
}

TEST(Grammar, AMaskHoldsTheTokensThatWouldAdvance) {
  const Grammar grammar = grammar_of(R"({"type": "array", "items": {"anyOf": [
      {"type": "integer"}, {"type": "string", "maxLength": 5}, {"$ref": "#"}]}})");
  for (const text::TinyFile& file : {text::byte_level_file(), text::byte_fallback_file()}) {
    const TokenTrie trie(*file.build());
    Random random(0);
    Matcher matcher(grammar);
    std::string text;
    while (text.size() < 24 && !matcher.must_end()) {
      const std::span<const std::uint64_t> mask = matcher.allowed_tokens(trie);
      std::vector<std::string> allowed;
      for (TokenId id = 0; id < trie.size(); ++id) {
        const std::string& bytes = trie.bytes_of(id);
        const bool is_allowed = (mask[id / 64] >> id % 64 & 1) != 0;
        ASSERT_EQ(is_allowed, !bytes.empty() && Matcher(grammar).advance(text + bytes))
            << text << id;
        if (is_allowed && bytes != "]") allowed.push_back(bytes);
      }
      // After the most white space that a grammar takes, only the bracket may be left.
      if (allowed.empty()) allowed.emplace_back("]");
      const std::string next = std::ranges::count(allowed, "\"") > 0 && random.below(2) == 0
                                   ? "\""
                                   : allowed[random.below(std::ssize(allowed))];
      ASSERT_TRUE(matcher.advance(next)) << text;
      text += next;
    }
  }
}

TEST(Grammar, AMaskLeavesOutWhatWouldRepeatAnItem) {
  const Grammar grammar = grammar_of(R"({"uniqueItems": true, "items": {"enum": [1, 12, "a"]}})");
  const TokenTrie trie(*text::byte_level_file().build());
  Matcher matcher(grammar);
  std::string text;
  for (const char& byte : std::string_view(R"([12, "a",1])")) {
    const std::span<const std::uint64_t> ahead = matcher.allowed_tokens(trie, {&byte, 1});
    const std::vector<std::uint64_t> expected(ahead.begin(), ahead.end());
    ASSERT_TRUE(matcher.advance({&byte, 1}));
    text += byte;
    ASSERT_TRUE(std::ranges::equal(matcher.allowed_tokens(trie), expected)) << text;
    for (TokenId id = 0; id < trie.size(); ++id) {
      const std::string& bytes = trie.bytes_of(id);
      ASSERT_EQ((expected[id / 64] >> id % 64 & 1) != 0,
                !bytes.empty() && Matcher(grammar).advance(text + bytes));
    }
  }
  // A text is refused as soon as it can only lead to a repetition.
  for (const char* start : {R"(["a",")", "[12,12", "[1,1,", R"([1,12,"a",)"})
    EXPECT_FALSE(Matcher(grammar).advance(start)) << start;
}

TEST(Grammar, AMatcherWithoutRoomForItsTablesGivesTheSameMasks) {
  constexpr std::string_view kSchema = R"({"type": "array", "maxItems": 40, "items": {"anyOf": [
      {"type": "string", "maxLength": 30}, {"$ref": "#"}]}})";
  const auto memory = std::make_shared<RequestMemory>(std::uint64_t{1} << 32);
  const Grammar roomy = grammar_of(kSchema);
  const Grammar cramped = grammar_of(kSchema, Reservation(memory));
  Reservation others(memory);
  ASSERT_TRUE(others.try_cover(memory->capacity() / 2));

  const TokenTrie trie(*text::byte_level_file().build());
  Matcher expected(roomy);
  Matcher matcher(cramped);
  const std::string item = R"("a text with é, \" and more")";
  const std::string text = fmt::format("[{0},[[{0},{0}],{0}],[{0},[]],{0}]", item);
  for (const char& byte : text) {
    ASSERT_TRUE(std::ranges::equal(matcher.allowed_tokens(trie), expected.allowed_tokens(trie)));
    ASSERT_TRUE(matcher.advance({&byte, 1}) && expected.advance({&byte, 1}));
  }
  EXPECT_TRUE(matcher.must_end());
}

TEST(Grammar, LookingAheadChangesNoMaskOfAnAmbiguousSchema) {
  // Each "[" opens three kinds of array, which soon makes more configurations than are kept.
  const Grammar grammar = grammar_of(R"({"anyOf": [
      {"type": "array", "items": {"anyOf": [{"$ref": "#"}, {"const": 1}]}},
      {"type": "array", "items": {"anyOf": [{"$ref": "#"}, {"const": 2}]}},
      {"type": "array", "items": {"anyOf": [{"$ref": "#"}, {"const": 3}]}}]})");
  Matcher expected(grammar);
  Matcher drafted(grammar);
  for (const char* draft : {"[3,[2,[3,[1,[[", "[2,[2,[[3,[[", "[[[3,[1,[[[["})
    drafted.would_end_with(draft);
  for (const char& byte : std::string_view("[[[[[[[[[[]]]]]]]]]")) {
    ASSERT_TRUE(expected.advance({&byte, 1}) && drafted.advance({&byte, 1}));
    if (byte != ']') continue;
    for (const char* item : {",1", ",2", ",3"}) {
      bool ends = false;
      for (std::string rest = item; !ends && rest.size() < 12;) {
        rest += ']';
        ends = expected.would_end_with(rest);
        ASSERT_EQ(drafted.would_end_with(rest), ends) << rest;
      }
    }
  }
}

}  // namespace
}  // namespace kbit::grammar
