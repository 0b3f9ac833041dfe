// The schemas of rows (messages, prompt and completion, Alpaca, ...), which their columns identify.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "train/data/dataset.h"
#include "train/data/row_columns.h"
#include "train/data/sample.h"

namespace kbit::train {

struct Schema {
  /// The columns that every such row has. If there are two, they are the prompt and the answer.
  std::vector<std::string> names;
  /// Reads the columns `names`, and those that any chat may have.
  Sample (*read)(Columns& row, const std::vector<std::string>& names, const DataOptions& options);
  /// Whether the row is one column of plain text.
  bool is_text = false;
};

/// Returns the schemas for `options.kind`, in the order in which a row is matched against them.
std::vector<Schema> schemas_to_try(const DataOptions& options);
/// Whether `options` name the columns to read, which turns off schema detection.
bool names_columns(const ColumnOptions& options);
/// Whether rows of this schema also have a rejected answer.
bool is_preference(std::string_view schema);

/// Whether rows with these columns can be read.
bool matches_schema(std::span<const std::string> columns, const DataOptions& options);
/// Whether any schema uses the column `name`.
bool is_known_column(std::string_view name, const DataOptions& options);

}  // namespace kbit::train
