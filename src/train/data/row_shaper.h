// Applies the options that reshape a row before its schema is detected: renames and templates.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"
#include "kbit/data.h"
#include "text/jinja/template.h"
#include "train/data/row_columns.h"

namespace kbit::train {

/// Parses the JSON object of names that `option` was given. The keys of the result are normalized.
std::map<std::string, std::string> read_renames(std::string_view option, const std::string& text);

/// Return the column that `options` name or render for that part of a row, or "" if they have none.
std::string prompt_column(const ColumnOptions& options);
std::string completion_column(const ColumnOptions& options);

/// Any number of threads may use a shaper at once.
class RowShaper {
 public:
  /// Throws an Error if a template or a mapping of names is malformed.
  explicit RowShaper(const ColumnOptions& options);

  bool has_templates() const { return !templates_.empty(); }
  /// Returns `row` with its columns, its messages' keys and their roles renamed.
  Json renamed(Json row) const;
  /// Adds a column for each template to `columns`. A cell is only ever a variable's
  /// value, so template syntax in it stays text. Throws an Error if a template fails.
  void render(Columns& columns) const;

 private:
  using Renames = std::map<std::string, std::string>;
  struct ColumnTemplate {
    std::string option;
    std::string column;
    std::string source;
    jinja::Template parsed;
  };

  void add_template(const std::string& option, const std::string& column,
                    const std::string& source);
  void rename_in_message(Json& message) const;

  Renames columns_;
  Renames message_keys_;
  Renames roles_;
  /// The normalized names of the columns that may hold messages.
  std::vector<std::string> message_columns_;
  std::vector<ColumnTemplate> templates_;
};

}  // namespace kbit::train
