#include "train/data/readers/rows.h"

#include <string_view>
#include <utility>

#include "base/json_numbers.h"
#include "base/message.h"
#include "base/strings.h"
#include "base/utf8.h"
#include "train/data/messages.h"
#include "train/data/schemas.h"

namespace kbit::train {
namespace {

/// Python writes NaN for a missing value, which JSON does not allow.
std::string with_nulls_for_nans(std::string_view text) {
  std::string json;
  bool is_in_string = false;
  for (size_t at = 0; at < text.size(); ++at) {
    if (!is_in_string && text.substr(at, 3) == "NaN") {
      json += "null";
      at += 2;
      continue;
    }
    json += text[at];
    if (text[at] == '"') is_in_string = !is_in_string;
    if (text[at] == '\\' && at + 1 < text.size()) json += text[++at];
  }
  return json;
}

Json parse_row(std::string_view text, CompatVersion compat) {
  utf8::require_valid(text, "the row");
  try {
    if (text.find("NaN") != std::string_view::npos)
      return parse_data(with_nulls_for_nans(text), "the row", compat);
    return parse_data(text, "the row", compat);
  } catch (const Error& failure) {
    // The parser counts lines of its own, and quotes bytes that may end inside a character.
    std::string cause = failure.cause().substr(0, failure.cause().find("; last read"));
    constexpr std::string_view kOwnLine = "at line 1, ";
    if (const size_t at = cause.find(kOwnLine); at != std::string::npos) {
      cause.replace(at, kOwnLine.size(), "at ");
    } else if (const size_t line = cause.find("at line"); line != std::string::npos) {
      cause.insert(line + 3, "its ");
    }
    throw Error(cause, "correct it, or export the rows again as JSON");
  }
}

/// Whether `start` opens an object or a list of rows, rather than prose that begins with a bracket.
bool starts_as_json(std::string_view start) {
  start = trim(start);
  if (!start.starts_with('[') && !start.starts_with('{')) return false;
  return trim(start.substr(1)).starts_with(start[0] == '[' ? '{' : '"');
}

void read_plain_rows(TextSource& source, const DataOptions& options, const RowSink& sink) {
  const bool by_paragraph = options.sample_by == "paragraph";
  if (options.sample_by.empty()) {
    sink.notice(format_message(
        "{} is read as plain text with a row on each line; --sample-by paragraph keeps "
        "paragraphs whole",
        source.name()));
  }
  while (!source.peek(1).empty()) {
    if (source.peek(1) == "\n") {
      source.skip(1);
      continue;
    }
    const std::int64_t line = source.line();
    std::string_view text = source.take_through(by_paragraph ? "\n\n" : "\n");
    if (trim(text).empty()) continue;
    while (text.ends_with('\n')) text.remove_suffix(1);
    if (utf8::find_invalid(text) != std::string_view::npos) {
      sink.add({line, text.size(), Error("the row is not valid UTF-8")});
    } else {
      const std::string& name = options.dataset_text_field;
      sink.add({line, text.size(), Json{{name.empty() ? "text" : name, text}}});
    }
  }
}

}  // namespace

Json Record::row(CompatVersion compat) && {
  if (const Error* fault = std::get_if<Error>(&content)) throw Error(*fault);
  const auto* json = std::get_if<JsonText>(&content);
  Json value = json != nullptr ? parse_row(json->text, compat) : std::get<Json>(std::move(content));
  if (value.is_array() && !value.empty() && value[0].is_object()) return {{"messages", value}};
  if (!value.is_object()) {
    throw error("the row is a JSON {}, not an object", type_name_of(value))
        .cure("give each value a column's name; {}", kCureForTables);
  }
  return value;
}

void read_rows(const DataFile& file, const DataOptions& options, const RowSink& sink) {
  TextSource source(file, options.data_encoding, options.compat);
  const std::string& extension = file.extension();
  const std::string_view start = source.peek(1 << 16);
  // Prose may well have a comma on every line.
  const bool is_prose = extension == ".txt" || extension == ".md";
  const bool is_table = extension == ".csv" || extension == ".tsv";
  // A program's output may have a banner line before its JSON.
  const bool has_banner = !is_prose && !is_table && options.sample_by.empty() &&
                          starts_as_json(start.substr(start.find('\n') + 1));
  if (extension.find("json") != std::string::npos || starts_as_json(start) || has_banner) {
    read_json_rows(source, options, sink);
  } else if (is_table || (options.sample_by.empty() &&
                          looks_like_table(start, is_prose ? "\t" : "\t,;", options))) {
    read_table_rows(source, options, sink);
  } else {
    read_plain_rows(source, options, sink);
  }
}

}  // namespace kbit::train
