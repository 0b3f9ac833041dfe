#include "base/table.h"

#include <algorithm>
#include <numeric>

namespace kbit {
namespace {

constexpr size_t kColumnGap = 2;

/// Narrows the widest columns until they fit in `room`, but not so far that they are unreadable.
void narrow_columns(std::vector<size_t>& widths, size_t room) {
  constexpr size_t kMinWidth = 8;
  size_t total = std::reduce(widths.begin(), widths.end()) + kColumnGap * (widths.size() - 1);
  for (; total > room; --total) {
    size_t& widest = *std::ranges::max_element(widths);
    if (widest <= kMinWidth) return;
    --widest;
  }
}

}  // namespace

TextTable::TextTable(std::string_view alignment, size_t indent)
    : alignment_(alignment), indent_(indent) {}

void TextTable::add_header(const std::vector<std::string>& titles) {
  std::vector<Cell> cells;
  cells.reserve(titles.size());
  for (const std::string& title : titles) cells.emplace_back(title, Style::bold);
  add_row(std::move(cells));
}

void TextTable::add_row(std::vector<Cell> cells) {
  for (Cell& cell : cells) cell.text = printable(cell.text);
  rows_.push_back(std::move(cells));
}

std::string TextTable::render(const Terminal& terminal) const {
  std::vector<size_t> widths;
  for (const std::vector<Cell>& row : rows_) {
    widths.resize(std::max(widths.size(), row.size()));
    for (size_t i = 0; i < row.size(); ++i)
      widths[i] = std::max(widths[i], display_width(row[i].text));
  }
  if (terminal.columns > 0 && !widths.empty())
    narrow_columns(widths, terminal.columns - std::min(indent_, terminal.columns));

  std::string text;
  for (const std::vector<Cell>& row : rows_) {
    std::vector<std::vector<std::string>> cells;
    size_t height = 1;
    for (size_t i = 0; i < row.size(); ++i)
      height = std::max(height, cells.emplace_back(wrapped(row[i].text, widths[i])).size());
    for (size_t level = 0; level < height; ++level) {
      std::string line(indent_, ' ');
      for (size_t i = 0; i < row.size(); ++i) {
        const std::string part = level < cells[i].size() ? cells[i][level] : "";
        const size_t padding = widths[i] - std::min(widths[i], display_width(part));
        const bool is_right = alignment_[std::min(i, alignment_.size() - 1)] == 'r';
        line.append(is_right ? padding : 0, ' ').append(terminal.paint(part, row[i].style));
        line.append((is_right ? 0 : padding) + kColumnGap, ' ');
      }
      text.append(line, 0, line.find_last_not_of(' ') + 1).push_back('\n');
    }
  }
  return text;
}

}  // namespace kbit
