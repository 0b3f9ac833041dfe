// Counts and reports the rows that are dropped or truncated, so that none is lost silently.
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
  /// `name` identifies the data in messages, such as "training data".
  DropReport(std::string name, const DataOptions& options);

  void keep(const RowPlace& place);
  void keep_truncated(const RowPlace& place, std::int64_t tokens);
  void drop_as_bad(const RowPlace& place, const Error& fault);
  /// A row that is flagged as not to be trained does not count as bad.
  void drop_as_skipped(const RowPlace& place, const std::string& reason);
  void drop_as_too_long(const RowPlace& place, std::int64_t prompt_tokens);
  /// Drops a row that exceeds `max_length`, and that may not be truncated.
  void drop_as_excessive(const RowPlace& place, std::int64_t tokens);

  /// Throws an Error if the first 10,000 rows were all bad.
  void abort_if_all_bad() const;
  /// Throws an Error if too many rows are bad, or none is left.
  void require_enough_rows() const;
  /// Throws an Error if one of several files has no usable row because of errors.
  void require_every_file() const;
  /// Moves the counts to `dataset`.
  void close(Dataset& dataset, std::vector<std::string>& notices);
  /// Formats a notice: "3 rows of the training data", followed by `what`.
  std::string sentence(std::int64_t rows, std::string_view what) const;

 private:
  struct Kind {
    std::int64_t rows = 0;
    /// The index of the first such row in `dropped_`.
    size_t first = 0;
    std::string cure;
    bool is_skipped = false;
  };
  struct FileTally {
    bool has_kept = false;
    /// The error and the line of the first dropped row that had no skip flag.
    std::optional<Error> fault;
    std::int64_t line = 0;
  };

  void drop(const RowPlace& place, const Error& fault, bool is_skipped = false);
  /// Returns the reasons by frequency, with errors before skip flags.
  std::vector<Kind> ranked_kinds() const;
  std::string listed_kinds() const;

  std::string name_;
  const DataOptions& options_;
  std::int64_t rows_ = 0;
  std::int64_t bad_ = 0;
  std::vector<RowNote> dropped_;
  std::vector<RowNote> truncated_;
  /// The dropped rows, grouped by their reason with its digits removed.
  std::map<std::string, Kind> kinds_;
  std::map<const DataFile*, FileTally> files_;
};

}  // namespace kbit::train
