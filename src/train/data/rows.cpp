#include "train/data/rows.h"

#include <algorithm>
#include <string_view>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/files.h"
#include "base/interrupt.h"
#include "base/strings.h"
#include "base/utf8.h"

namespace kbit::train {
namespace {

void require_json_lines(const fs::path& file, std::string_view content) {
  const std::string_view first_line = trim(content.substr(0, content.find('\n')));
  const bool is_one_value =
      first_line == "{" || (content.starts_with('[') && content.ends_with(']'));
  if (is_one_value) {
    throw error("{} is one JSON value, where JSON Lines are expected", file.string())
        .cure("write one object on each line, as `jq -c '.[]'` does for a list");
  }
}

Json parse_row(std::string_view line) {
  utf8::require_valid(line, "the line");
  Json row;
  try {
    row = parse_json(line, "the line");
  } catch (const Error& failure) {
    // The parser counts lines of its own, and quotes bytes that may end inside a character.
    std::string cause = failure.cause().substr(0, failure.cause().find("; last read"));
    constexpr std::string_view kOwnLine = "line 1, ";
    if (const size_t at = cause.find(kOwnLine); at != std::string::npos) {
      cause.erase(at, kOwnLine.size());
    }
    throw Error(cause);
  }
  if (!row.is_object()) throw error("the line is a JSON {}, not an object", row.type_name());
  return row;
}

}  // namespace

void read_rows(const fs::path& file, const RowSink& sink) {
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  const std::string content = read_file(file);
  std::string_view rest = content;
  if (rest.starts_with(kByteOrderMark)) rest.remove_prefix(kByteOrderMark.size());
  require_json_lines(file, trim(rest));

  for (std::int64_t number = 1; !rest.empty(); ++number) {
    check_interrupt();
    const std::string_view line = rest.substr(0, rest.find('\n'));
    rest.remove_prefix(std::min(line.size() + 1, rest.size()));
    if (trim(line).empty()) continue;
    Json row;
    try {
      row = parse_row(line);
    } catch (const Error& failure) {
      sink.on_fault(number, failure.cause());
      continue;
    }
    sink.on_row(number, row);
  }
}

}  // namespace kbit::train
