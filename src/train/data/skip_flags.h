// The flags with which data files exclude a row or a message from training.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "base/error.h"
#include "base/json.h"

namespace kbit::train {

/// Whether a column with this normalized name and this value excludes its row.
bool is_row_skip_flag(std::string_view name, const Json& value);
/// Returns the number in a cell, which may hold it as a string.
std::optional<long double> number_in_cell(const Json& value);
/// Whether `message`, whose keys are normalized, is excluded. Throws an Error for a flag that kbit
/// cannot honour.
bool is_message_skipped(const Json& message, const Json& content, const std::string& field);

/// A `label` of 0 may flag a rejected answer or name a class. Only the whole file can tell which.
class ZeroLabels {
 public:
  /// `answer` is a hash of the row's last message.
  void add(const Json& label, std::uint64_t answer, std::int64_t line);
  /// Throws an Error unless the labels are classes: there are more than 0 and 1, or the rows with 0
  /// all have one answer, which names the class.
  void require_classes(const std::string& file) const;

 private:
  bool has_other_classes_ = false;
  std::int64_t zeros_ = 0;
  std::int64_t first_line_ = 0;
  std::uint64_t first_answer_ = 0;
  bool answers_differ_ = false;
};

}  // namespace kbit::train
