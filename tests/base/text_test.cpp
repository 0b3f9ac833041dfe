#include <vector>

#include <nlohmann/json.hpp>

#include "base/json.h"
#include "base/strings.h"
#include "base/utf8.h"
#include "support/support.h"

namespace kbit {
namespace {

TEST(Utf8, EveryLengthRoundTrips) {
  std::string text;
  for (const char32_t code : {U'a', U'é', U'你', U'😀'}) {
    const size_t at = text.size();
    utf8::append(text, code);
    EXPECT_EQ(utf8::first(text.substr(at)).code, code);
  }
  EXPECT_EQ(text, "aé你😀");
}

TEST(Utf8, RefusesOverlongFormsSurrogatesAndValuesPastUnicode) {
  for (const char* bad : {"\xC0\x80", "\xE0\x9F\xBF", "\xED\xA0\x80", "\xF0\x8F\xBF\xBF",
                          "\xF4\x90\x80\x80", "\x80", "\xE4\xBD"}) {
    EXPECT_EQ(utf8::find_invalid(std::string("ok") + bad), 2);
  }
  EXPECT_EQ(utf8::first("\xE4\xBD").status, utf8::Character::Status::incomplete);
  EXPECT_EQ(utf8::first("\xE4\xBDx").length, 2);
}

TEST(Utf8, CutsBetweenCharacters) {
  const std::vector<size_t> expected{0, 1, 1, 1, 4, 5, 5};
  for (size_t offset = 0; offset < expected.size(); ++offset)
    EXPECT_EQ(utf8::floor_boundary("a你b", offset), expected[offset]);
  EXPECT_EQ(utf8::floor_boundary("\x80\x80", 1), 0);
}

TEST(Json, ParsesAsTheLibraryDoesUpToADepth) {
  const auto nested = [](size_t depth) {
    return std::string(depth, '[') + std::string(depth, ']');
  };
  for (const std::string& text :
       {nested(200), std::string("1.5"),
        std::string(
            R"({"b": 1, "a": [null, true, -1, "[", {}, [], [["k", 1]]], "b": {"b": 2}})")}) {
    EXPECT_EQ(parse_json(text, "it").dump(), Json::parse(text).dump());
  }
  EXPECT_THAT(test::error_of([&] { parse_json(nested(201), "it"); }),
              testing::HasSubstr("it is nested more than 200 levels"));
  EXPECT_THAT(test::error_of([] { parse_json("{}\n}", "it"); }), testing::HasSubstr("line 2"));
}

TEST(Strings, ReadsOnlyWholeNumbersThatFit) {
  EXPECT_EQ(to_number<int>("-12"), -12);
  EXPECT_EQ(to_number<double>("1.5"), 1.5);
  for (const char* bad : {"", "1x", " 1", "1.5", "4294967297"})
    EXPECT_EQ(to_number<int>(bad), std::nullopt) << bad;
}

TEST(Strings, ReplacesInLinearTime) {
  EXPECT_EQ(replace_all("a,b,,c", ",", ", "), "a, b, , c");
  EXPECT_EQ(replace_all(std::string(4'000'000, 'a'), "aa", "b").size(), 2'000'000);
}

TEST(Strings, FormatsSizesAndSuggestsNames) {
  EXPECT_EQ(format_bytes(999), "999 B");
  EXPECT_EQ(format_bytes(999'600), "1 MB");
  EXPECT_EQ(format_bytes(1'711'000'000), "1.71 GB");
  const std::vector<std::string> names{"threads", "temperature"};
  EXPECT_EQ(nearest("treads", names), "threads");
  EXPECT_EQ(nearest("banana", names), std::nullopt);
}

}  // namespace
}  // namespace kbit
