// Reads a row as the kind that a training method needs.
#pragma once

#include <vector>

#include "base/json.h"
#include "train/data/parsed_row.h"
#include "train/data/row_shaper.h"
#include "train/data/schemas.h"

namespace kbit::train {

/// Any number of threads may use a reader at once.
class RowReader {
 public:
  /// Throws an Error if a template or a mapping of names is malformed.
  explicit RowReader(DataOptions options);

  const DataOptions& options() const { return options_; }
  /// Detects the schema of `row`, unless the options name its columns. Throws an Error that names
  /// the field, if the row is bad.
  ParsedRow read(Json row) const;
  /// Whether `row` has the columns of some schema, and all that the templates read.
  bool has_columns(Json row) const;

 private:
  /// Returns null if no schema matches.
  const Schema* schema_of(Columns& columns) const;
  void check_intent(const Json& row, const Schema& schema) const;
  /// Each of these reads one kind of row into `parsed`.
  void read_answers(const Schema& schema, Columns& columns, ParsedRow& parsed) const;
  void read_pair(const Schema& schema, Columns& columns, ParsedRow& parsed) const;
  void read_labelled_completion(const Schema& schema, Columns& columns, ParsedRow& parsed) const;
  void read_class(const Schema& schema, Columns& columns, ParsedRow& parsed) const;
  void read_prompt(const Schema& schema, Columns& columns, ParsedRow& parsed) const;
  /// Returns `PromptRow::columns`. `answer` is the one that the schema found, or empty.
  Json other_columns(Columns& columns, std::string answer) const;

  DataOptions options_;
  RowShaper shaper_;
  std::vector<Schema> schemas_;
};

}  // namespace kbit::train
