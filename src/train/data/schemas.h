// Detects the schema of a row (messages, prompt and completion, Alpaca, ...) from its columns.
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
  /// The columns that identified the schema, such as "question and answer".
  std::string schema;
  /// The non-empty columns that the sample does not use.
  std::vector<std::string> unused;
  /// Why the row is excluded from training, or empty. If it is set, the other fields are not.
  std::string skip_reason;
  /// The column `label`, if the row has one beside its answer.
  Json label;
};

/// Detects the schema of `row`, unless `options` names the columns. Throws an Error that names the
/// field, if the row is bad.
ParsedRow read_sample(const Json& row, const DataOptions& options);
/// Whether `options` name the columns to read, which turns off schema detection.
bool names_columns(const DataOptions& options);
/// Whether rows of this schema also have a rejected answer.
bool is_preference(std::string_view schema);
/// Returns a row that reads back as `sample` without any option.
Json as_row(const Sample& sample);

/// Whether rows with these columns can be read.
bool matches_schema(std::span<const std::string> columns, const DataOptions& options);
/// Whether any schema uses the column `name`.
bool is_known_column(std::string_view name, const DataOptions& options);

}  // namespace kbit::train
