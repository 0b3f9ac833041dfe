// The marks with which files say that a row or a message is not to be trained.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "base/error.h"
#include "base/json.h"

namespace kbit::train {

/// Whether a column of this plain name and value switches its row off.
bool is_row_skip_flag(std::string_view name, const Json& value);
/// For a message with plain keys. Throws an Error for a mark that kbit cannot honour.
bool is_message_skipped(const Json& message, const Json& content, const std::string& field);

/// A `label` of 0 may mark a rejected answer, or name a class. Only the whole file can tell.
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
