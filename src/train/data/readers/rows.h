// Readers for the file formats that rows come in: JSON Lines, JSON, CSV, TSV and plain text.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <variant>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/json.h"
#include "train/data/readers/text_source.h"

namespace kbit::train {

/// An unparsed row. JSON is parsed later, on the thread pool.
struct Record {
  struct JsonText {
    std::string text;
  };

  /// Parses the row into an object. Throws an Error if it is bad.
  Json row(CompatVersion compat) &&;

  std::int64_t line = 0;
  /// The row's size in the file.
  size_t bytes = 0;
  std::variant<Error, JsonText, Json> content;
};

struct RowSink {
  std::function<void(Record)> add;
  /// Receives warnings about how a file was read.
  std::function<void(std::string)> notice;
};

/// Detects the file's format, and passes its rows to `sink` in order. Throws an Error if it cannot
/// be read to its end.
void read_rows(const DataFile& file, const DataOptions& options, const RowSink& sink);

/// Reads JSON Lines, a list of rows, an object that holds such a list, or concatenated objects.
void read_json_rows(TextSource& source, const DataOptions& options, const RowSink& sink);
/// Whether the text has a header with known columns, or else lines with equally many `delimiters`.
bool looks_like_table(std::string_view start, std::string_view delimiters,
                      const DataOptions& options);
/// Reads CSV with any common delimiter.
void read_table_rows(TextSource& source, const DataOptions& options, const RowSink& sink);

}  // namespace kbit::train
