// The containers that rows come in.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <variant>
#include <vector>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/json.h"
#include "train/data/readers/text_source.h"

namespace kbit::train {

/// A row as a reader finds it. JSON is parsed later, when many threads can do that.
struct Record {
  struct JsonText {
    std::string text;
  };

  /// The row's object. Throws an Error if it is bad.
  Json row(CompatVersion compat) &&;

  std::int64_t line = 0;
  /// How much of the file it took.
  size_t bytes = 0;
  std::variant<Error, JsonText, Json> content;
};

struct RowSink {
  std::function<void(Record)> add;
  /// For what the user should know about how a file was read.
  std::function<void(std::string)> notice;
};

/// Finds out what kind of file it is, and reports its rows in order. Throws an Error if it cannot
/// be read to its end.
void read_rows(const DataFile& file, const DataOptions& options, const RowSink& sink);

/// JSON Lines, a list of rows, an object that holds such a list, or objects one after the other.
void read_json_rows(TextSource& source, const DataOptions& options, const RowSink& sink);
/// Whether the text has a header with known columns, or else lines with equally many `delimiters`.
bool looks_like_table(std::string_view start, std::string_view delimiters,
                      const DataOptions& options);
/// CSV with any usual delimiter.
void read_table_rows(TextSource& source, const DataOptions& options, const RowSink& sink);

}  // namespace kbit::train
