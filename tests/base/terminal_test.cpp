#include "base/terminal.h"

#include <gtest/gtest.h>

#include "base/table.h"

namespace kbit {
namespace {

TEST(Terminal, WidthCountsColumns) {
  EXPECT_EQ(display_width("né"), 2);
  EXPECT_EQ(display_width("ne\u0301"), 2);
  EXPECT_EQ(display_width("日本"), 4);
  EXPECT_EQ(clipped("日本語", 6), "日本語");
  EXPECT_EQ(clipped("日本語", 4), "日…");
}

TEST(Terminal, WrappingPrefersSpacesAndLosesNoText) {
  using Lines = std::vector<std::string>;
  EXPECT_EQ(wrapped("one two three", 7), Lines({"one two", "three"}));
  EXPECT_EQ(wrapped("abcdefg", 3), Lines({"abc", "def", "g"}));
  EXPECT_EQ(wrapped("日本", 1), Lines({"日", "本"}));
  EXPECT_EQ(wrapped("", 0), Lines({""}));
}

TEST(TextTable, AlignsEscapesAndPaints) {
  TextTable table("lr");
  table.add_header({"name", "n"});
  table.add_row({"日本", {"100", Style::good}});
  table.add_row({"\x1b"});
  EXPECT_EQ(table.render({}), "name    n\n日本  100\n\\x1b\n");
  EXPECT_NE(table.render({80, true}).find("日本  \x1b[32m100\x1b[0m\n"), std::string::npos);
}

TEST(TextTable, WrapsItsWidestColumn) {
  TextTable table("l", 1);
  table.add_row({"data", "many words in one cell"});
  EXPECT_EQ(table.render({.columns = 18}), " data  many words\n       in one cell\n");
}

}  // namespace
}  // namespace kbit
