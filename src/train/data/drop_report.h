// Keeps count of the rows that are dropped or cut, so that none vanishes in silence.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "train/data/readers/row_stream.h"

namespace kbit::train {

class DropReport {
 public:
  /// `name` says in messages which data this is.
  DropReport(std::string name, const DataOptions& options);

  void keep(const RowPlace& place);
  void keep_truncated(const RowPlace& place, std::int64_t tokens);
  void drop_as_bad(const RowPlace& place, const Error& fault);
  /// A row that its file marks as not to be trained is not bad.
  void drop_as_skipped(const RowPlace& place, const std::string& reason);
  void drop_as_too_long(const RowPlace& place, std::int64_t prompt_tokens);

  /// Throws an Error if a great many rows have come, and all were bad.
  void abort_if_all_bad() const;
  /// Throws an Error if too many rows are bad, or none is left.
  void require_enough_rows() const;
  /// Throws an Error if one file of several has lost all its rows to faults.
  void require_every_file() const;
  /// Moves the counts to `dataset`.
  void close(Dataset& dataset, std::vector<std::string>& notices);
  /// "3 rows of the training data", and then `what`.
  std::string sentence(std::int64_t rows, std::string_view what) const;

 private:
  struct Kind {
    std::int64_t rows = 0;
    /// Where its first row is in `dropped_`.
    size_t first = 0;
    std::string cure;
    bool is_skipped = false;
  };
  struct FileTally {
    bool has_kept = false;
    /// The first row that was dropped but not marked, and its line.
    std::optional<Error> fault;
    std::int64_t line = 0;
  };

  void drop(const RowPlace& place, const Error& fault, bool is_skipped = false);
  /// The most frequent first, but faults before marks.
  std::vector<Kind> ranked_kinds() const;
  std::string listed_kinds() const;

  std::string name_;
  const DataOptions& options_;
  std::int64_t rows_ = 0;
  std::int64_t bad_ = 0;
  std::vector<RowNote> dropped_;
  std::vector<RowNote> truncated_;
  /// By reason, without its numbers.
  std::map<std::string, Kind> kinds_;
  std::map<const DataFile*, FileTally> files_;
};

}  // namespace kbit::train
