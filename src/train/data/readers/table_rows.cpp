// Reads CSV and TSV as spreadsheets save them.
#include <algorithm>
#include <map>
#include <optional>
#include <set>
#include <string_view>
#include <utility>

#include "base/strings.h"
#include "base/utf8.h"
#include "train/data/messages.h"
#include "train/data/readers/rows.h"
#include "train/data/schemas.h"

namespace kbit::train {
namespace {

using Cells = std::vector<std::string>;

constexpr std::string_view kDelimiters = "\t,;|";

struct TableLine {
  Cells cells;
  /// The length in bytes, including line breaks inside cells, or npos if a quote is never closed.
  size_t length = std::string_view::npos;
  /// The number, from 1, of a cell whose quotes are not doubled as they should be.
  size_t misquoted = 0;
};

/// Appends the quoted text to `cell`, and returns the offset after the closing quote, or npos.
size_t read_quoted(std::string_view text, size_t opening, std::string& cell) {
  for (size_t at = opening + 1;;) {
    const size_t quote = text.find('"', at);
    if (quote == std::string_view::npos) return quote;
    cell += text.substr(at, quote - at);
    if (text.substr(quote + 1, 1) != "\"") return quote + 1;
    cell += '"';
    at = quote + 2;
  }
}

TableLine split_line(std::string_view text, char delimiter) {
  const auto is_end = [&](char c) { return c == delimiter || c == '\n'; };
  const auto next_end = [&](size_t from) -> size_t {
    return std::find_if(text.begin() + from, text.end(), is_end) - text.begin();
  };
  TableLine line;
  for (size_t at = 0;;) {
    size_t end = next_end(at);
    std::string cell(text.substr(at, end - at));
    if (trim(cell).starts_with('"')) {
      std::string inside;
      const size_t after = read_quoted(text, at + cell.find('"'), inside);
      if (after == std::string_view::npos) return line;
      if (trim(text.substr(after, next_end(after) - after)).empty()) {
        cell = std::move(inside);
        end = next_end(after);
      } else if (delimiter != '\t' && line.misquoted == 0) {
        // Between tabs, quotes are often just text.
        line.misquoted = line.cells.size() + 1;
      }
    }
    line.cells.push_back(std::move(cell));
    at = end + 1;
    if (end < text.size() && text[end] == delimiter) continue;
    line.length = std::min(at, text.size());
    return line;
  }
}

size_t filled_cells(const Cells& cells) {
  return std::ranges::count_if(cells, [](const std::string& cell) { return !trim(cell).empty(); });
}

struct Header {
  char delimiter = ',';
  /// The byte offset of the header.
  size_t offset = 0;
  bool has_known_columns = false;
  size_t columns = 0;
  /// `agreeing` of the `lines` examined have as many cells as the header.
  size_t agreeing = 0;
  size_t lines = 0;

  auto merit() const { return std::tuple(has_known_columns, columns > 1, agreeing, columns); }
};

/// The header is the first line with known columns, or else the first full line of the usual
/// length.
Header find_header(std::string_view text, char delimiter, const DataOptions& options) {
  constexpr size_t kLinesLookedAt = 30;
  std::vector<std::pair<size_t, Cells>> lines;
  std::map<size_t, size_t> counts;
  for (size_t at = 0; at < text.size() && lines.size() < kLinesLookedAt;) {
    TableLine line = split_line(text.substr(at), delimiter);
    if (line.length == std::string_view::npos) break;
    if (filled_cells(line.cells) > 0) {
      ++counts[line.cells.size()];
      lines.emplace_back(at, std::move(line.cells));
    }
    at += line.length;
  }
  Header header{.delimiter = delimiter, .lines = lines.size()};
  if (lines.empty()) return header;
  const size_t usual = std::ranges::max_element(counts, {}, [](const auto& count) {
                         return std::pair(count.second, count.first);
                       })->first;
  const auto first_full = std::ranges::find_if(lines, [&](const auto& line) {
    return line.second.size() == usual && filled_cells(line.second) >= std::min<size_t>(2, usual);
  });
  // One known word may well be a title, or data.
  auto found = std::ranges::find_if(lines, [&](const auto& line) {
    const Cells& cells = line.second;
    if (!matches_schema(cells, options)) return false;
    const auto is_enough = [&](const std::string& cell) {
      return matches_schema({&cell, 1}, options);
    };
    if (std::ranges::none_of(cells, is_enough)) return true;
    return cells.size() >= usual &&
           (first_full == lines.end() || &line <= &*first_full + (usual == 1 ? 2 : 0));
  });
  header.has_known_columns = found != lines.end();
  if (found == lines.end()) found = first_full;
  if (found == lines.end()) return header;
  header.offset = found->first;
  header.columns = found->second.size();
  header.agreeing = counts[header.columns];
  return header;
}

Header best_header(std::string_view text, std::string_view delimiters, const DataOptions& options) {
  std::vector<Header> headers;
  for (const char delimiter : delimiters) headers.push_back(find_header(text, delimiter, options));
  return std::ranges::max(headers, {}, &Header::merit);
}

class TableRows {
 public:
  TableRows(TextSource& source, const DataOptions& options, const RowSink& sink)
      : source_(source), sink_(sink) {
    const Header header = best_header(source.peek(1 << 20), kDelimiters, options);
    delimiter_ = header.delimiter;
    const bool has_title = source.peek(header.offset).find_first_not_of("\t,;| \n") != size_t(-1);
    source.skip(header.offset);
    if (has_title) {
      sink.notice(
          fmt::format("the header of {} is taken to be line {}; what is above it is not read",
                      source.name(), source.line()));
    }
    header_ = take_line().cells;
    is_padded_ = header_.size() > 1 &&
                 std::all_of(header_.begin() + 1, header_.end(),
                             [](const std::string& name) { return name.starts_with(' '); });
    std::set<std::string> seen;
    for (const std::string& name : header_) {
      utf8::require_valid(name, "the header of " + source.name());
      names_.push_back(trim(name).empty() ? fmt::format("column {}", names_.size() + 1)
                                          : std::string(trim(name)));
      if (seen.insert(normalized_name(names_.back())).second) continue;
      throw error("{} has two columns named '{}'", source.name(), names_.back())
          .cure("rename one, or add a header if the first line is data");
    }
  }

  void read() {
    while (!source_.peek(1).empty()) {
      const std::int64_t number = source_.line();
      TableLine line = take_line();
      if (filled_cells(line.cells) == 0) continue;
      if (!has_warned_ && std::ranges::any_of(line.cells, [&](const std::string& cell) {
            return holds_rows(cell);
          })) {
        has_warned_ = true;
        sink_.notice(
            fmt::format("a quoted cell in line {} of {} holds lines that look like rows; if they "
                        "are, double or remove the quote that opens it",
                        number, source_.name()));
      }
      if (const std::optional<Error> fault = fault_of(line)) {
        sink_.add({number, line.length, *fault});
      } else {
        sink_.add({number, line.length, as_object(std::move(line.cells))});
      }
    }
  }

 private:
  TableLine take_line() {
    const std::int64_t number = source_.line();
    TableLine line;
    source_.take([&](std::string_view text, bool is_all) {
      line = split_line(text, delimiter_);
      return line.length == text.size() && !is_all ? std::string_view::npos : line.length;
    });
    if (line.length != std::string_view::npos) return line;
    throw error("line {} of {} opens a quote that is never closed", number, source_.name())
        .cure("close it, and write a quote inside a cell as \"\"");
  }

  /// Whether `cell` contains whole lines that each have as many cells as the header.
  bool holds_rows(std::string_view cell) const {
    size_t lines = 0;
    for (size_t at = cell.find('\n'), end = 0;
         at != cell.npos && (end = cell.find('\n', at + 1)) != cell.npos; at = end, ++lines) {
      if (std::ranges::count(cell.substr(at, end - at), delimiter_) + 1 != std::ssize(names_))
        return false;
    }
    return names_.size() > 1 && lines >= (delimiter_ == '\t' ? 1U : 2U);
  }

  std::optional<Error> fault_of(TableLine& line) const {
    const std::string cure =
        "put quotes around a cell that holds a delimiter or a line break, and double the quotes "
        "inside it";
    Cells& cells = line.cells;
    if (line.misquoted != 0)
      return Error(fmt::format("cell {} has a stray quote", line.misquoted), cure);
    while (cells.size() > names_.size() && trim(cells.back()).empty()) cells.pop_back();
    while (cells.size() < names_.size() && trim(header_[cells.size()]).empty())
      cells.emplace_back();
    if (cells.size() != names_.size()) {
      return Error(fmt::format("the row has {}, but the header has {}",
                               counted(std::ssize(cells), "cell"), names_.size()),
                   cure);
    }
    if (cells == header_) return Error("the row repeats the header");
    for (size_t i = 0; i < cells.size(); ++i) {
      if (utf8::find_invalid(cells[i]) != std::string_view::npos)
        return Error(names_[i] + " is not valid UTF-8");
    }
    return {};
  }

  Json as_object(Cells cells) const {
    Json::object_t row;
    row.reserve(cells.size());
    for (size_t i = 0; i < cells.size(); ++i) {
      if (is_padded_ && i > 0 && cells[i].starts_with(' ')) cells[i].erase(0, 1);
      if (cells[i].empty() && trim(header_[i]).empty()) continue;
      row.emplace_back(names_[i], std::move(cells[i]));
    }
    return row;
  }

  TextSource& source_;
  const RowSink& sink_;
  char delimiter_;
  Cells header_;
  Cells names_;
  /// Whether a space follows each delimiter, as in a file that was typed.
  bool is_padded_;
  bool has_warned_ = false;
};

}  // namespace

bool looks_like_table(std::string_view start, std::string_view delimiters,
                      const DataOptions& options) {
  if (!options.prompt_field.empty()) return true;
  const Header known = best_header(start, kDelimiters, options);
  if (known.has_known_columns && (known.offset == 0 || known.columns > 1) &&
      2 * known.agreeing > known.lines) {
    return true;
  }
  const Header even = best_header(start, delimiters, options);
  return even.columns > 1 && even.agreeing >= 3 && even.agreeing + 3 >= even.lines &&
         2 * even.agreeing > even.lines;
}

void read_table_rows(TextSource& source, const DataOptions& options, const RowSink& sink) {
  TableRows(source, options, sink).read();
}

}  // namespace kbit::train
