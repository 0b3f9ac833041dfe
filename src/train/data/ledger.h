// Keeps count of the rows that are dropped or cut, so that none vanishes in silence.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "train/data/row_stream.h"

namespace kbit::train {

class Ledger {
 public:
  /// `name` says in messages which data this is.
  Ledger(std::string name, const DataOptions& options);

  void keep() { ++rows_; }
  void keep_truncated(const RowPlace& place, std::int64_t tokens);
  void drop_as_bad(const RowPlace& place, const Error& fault);
  void drop_as_too_long(const RowPlace& place, std::int64_t prompt_tokens);

  /// Throws an Error if a great many rows have come, and all were bad.
  void require_hope() const;
  /// Throws an Error if too many rows are bad, or none is left.
  void require_enough() const;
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
  };

  void drop(const RowPlace& place, const Error& fault);
  /// The most frequent first.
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
};

}  // namespace kbit::train
