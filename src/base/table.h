// Aligned columns of text.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/terminal.h"

namespace kbit {

/// Lays out cells in columns, by their width on a terminal. Control characters in them are escaped.
class TextTable {
 public:
  struct Cell {
    Cell(std::string content = {}, Style look = Style::plain)
        : text(std::move(content)), style(look) {}
    Cell(const char* content) : Cell(std::string(content)) {}

    std::string text;
    Style style;
  };

  /// `alignment` has an 'l' or an 'r' for each column. Its last letter applies to any further ones.
  explicit TextTable(std::string_view alignment = "l", size_t indent = 0);

  void add_header(const std::vector<std::string>& titles);
  void add_row(std::vector<Cell> cells);
  /// Returns the lines, each with its line break. If they are too wide for `terminal`, the widest
  /// columns are wrapped.
  std::string render(const Terminal& terminal) const;

 private:
  std::string alignment_;
  size_t indent_;
  std::vector<std::vector<Cell>> rows_;
};

}  // namespace kbit
