#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <nlohmann/json.hpp>

#include "base/json.h"
#include "train/compat_version.h"

namespace kbit::train {

inline constexpr std::string_view kCureForTables =
    "save a table from Python with to_json(FILE, orient='records', lines=True)";

/// A row that remembers which of its columns were read. Names ignore letter case and surrounding
/// spaces. The functions that read a column throw an Error that names it, if its value is bad.
class Columns {
 public:
  /// `row` must outlive this object.
  Columns(const Json& row, CompatVersion compat);

  const Json& row() const { return *row_; }
  /// Adds a column that a template rendered. Its text is never parsed as a list of messages.
  void add_rendered(const std::string& name, std::string text);
  /// Notes that a template read the column, which is then neither a flag nor an extra of a chat.
  void mark_as_templated(const std::string& name);

  bool mentions(const std::string& name) { return find(name) != nullptr; }
  bool has(const std::string& name);
  /// Returns the value of a column that has not been read yet, or else null.
  Json untaken(const std::string& name);
  /// Returns the value of a column, or null. A list of messages inside a string is parsed.
  const Json& take(const std::string& name);
  /// Works like `take`, but returns null for a column that a template read.
  const Json& take_extra(const std::string& name);
  std::string text(const std::string& name);
  /// Returns "" where `take_extra` returns null.
  std::string optional_text(const std::string& name);
  std::string nonempty_text(const std::string& name);
  Json messages(const std::string& name);

  /// Describes a skip flag that excludes the row. The columns in `content` are data, never flags.
  std::string skip_reason(std::span<const std::string> content) const;
  std::vector<std::string> unused() const;

 private:
  struct Column {
    std::string name;
    std::string plain;
    /// The cell in the row. A rendered column has none.
    const Json* cell = nullptr;
    bool is_taken = false;
    bool is_templated = false;
    /// Unless it is null, this takes the place of the cell.
    Json parsed;

    const Json& value() const { return parsed.is_null() ? *cell : parsed; }
  };

  /// Finds a column by its exact name, or else by its normalized name.
  Column* find(const std::string& name);

  const Json* row_;
  CompatVersion compat_;
  std::vector<Column> all_;
};

}  // namespace kbit::train
