// Chooses the rows that a run reads, and how often: slices, `max_samples` and weights.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "train/data/readers/data_files.h"
#include "train/data/split.h"

namespace kbit::train {

/// Returns the first row and the end of a slice in the syntax of `datasets`, such as "[:20%]" or
/// "[-500:]", among `rows` rows. An empty slice means all. Throws an Error if it is malformed.
std::pair<std::int64_t, std::int64_t> resolve_slice(const std::string& slice, std::int64_t rows);

/// The rows of some files, as the first pass finds them.
struct ScannedRows {
  RowKeys keys;
  /// The number of rows in each file.
  std::vector<std::int64_t> file_rows;
  /// If duplicates are to be left out: the index of each usable row, and a hash of all its columns.
  std::vector<std::pair<std::int64_t, std::uint64_t>> contents;
};

/// A sample is the rows with the smallest seeded hashes. So it depends neither on the rows' order
/// nor on the tokenizer, and a smaller sample is part of a larger one.
class RowSelection {
 public:
  /// Selects all rows. `files` must outlive the selection.
  RowSelection(std::span<const DataFile> files, ScannedRows rows, std::uint64_t seed);

  /// Applies the slice and `max_samples` of each file's source, and then leaves out duplicates.
  void apply_sources(std::vector<std::string>& notices);
  /// Keeps `count` of the selected rows. 0 keeps all.
  void sample(std::int64_t count, std::vector<std::string>& notices);
  /// Keeps the selected rows that `mask` marks.
  void keep(const std::vector<bool>& mask);

  bool contains(std::int64_t row) const { return row < std::ssize(selected_) && selected_[row]; }
  /// The keys of the selected rows. The other rows have none.
  const RowKeys& keys() const { return keys_; }
  /// Returns how often each row is read: 0 if it is not selected, 1 if it is held out, and
  /// otherwise as the weight of its source says.
  std::vector<int> copies(const std::vector<bool>& held_out) const;

 private:
  struct Range {
    const DatasetSource* source;
    std::int64_t begin;
    std::int64_t end;
  };

  /// Returns the usable rows from `begin` to `end`, in the order of a seeded hash.
  std::vector<std::int64_t> ranked(std::int64_t begin, std::int64_t end,
                                   std::uint64_t stream) const;
  void sample(const Range& range, std::int64_t count, std::vector<std::string>& notices);
  void drop_duplicates(std::vector<std::string>& notices);
  void drop(std::int64_t row);

  RowKeys keys_;
  std::vector<bool> selected_;
  std::vector<Range> ranges_;
  std::uint64_t seed_;
  decltype(ScannedRows::contents) contents_;
};

}  // namespace kbit::train
