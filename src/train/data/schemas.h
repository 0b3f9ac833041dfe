// The shapes of rows: which columns hold what.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"
#include "train/data/dataset.h"
#include "train/data/sample.h"

namespace kbit::train {

inline constexpr std::string_view kCureForTables =
    "save a table from Python with to_json(FILE, orient='records', lines=True)";

struct ParsedRow {
  Sample sample;
  /// The columns that made the shape, such as "question and answer".
  std::string schema;
  /// The columns that hold something, but are no part of the sample.
  std::vector<std::string> unused;
  /// Unless empty, how the row says that it is not to be trained. The rest then means nothing.
  std::string skip_reason;
  /// The column `label`, if the row has one beside its answer.
  Json label;
};

/// Detects the shape of `row`, unless `options` names the columns. Throws an Error that names the
/// field, if the row is bad.
ParsedRow read_sample(const Json& row, const DataOptions& options);
/// Whether `options` say which columns to read, so that no shape is detected.
bool names_columns(const DataOptions& options);
/// Whether such rows also have an answer that was rejected.
bool is_preference(std::string_view schema);
/// A row that reads as `sample` without any option.
Json as_row(const Sample& sample);

/// Whether rows with these columns can be read.
bool matches_schema(std::span<const std::string> columns, const DataOptions& options);
/// Whether any shape has a use for it.
bool is_known_column(std::string_view name, const DataOptions& options);

}  // namespace kbit::train
