// Which rows are held out, in a form that finds them again without holding any of them.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "train/data/sample.h"

namespace kbit::train {

/// Hashes of a row, which depend neither on its file's format nor on the tokenizer.
struct RowKey {
  explicit RowKey(const Sample& sample);

  /// Of all that comes before the first answer, or of the whole text if nothing does.
  std::uint64_t prompt;
  std::uint64_t whole;
};

/// In file order, with nothing for a row that cannot be used.
using RowKeys = std::vector<std::optional<RowKey>>;

struct Split {
  enum class By {
    nothing,
    /// The held-out rows came in files of their own.
    files,
    /// The seed and this hash give each row a place from 0 to 1. Those below `fraction` are held
    /// out.
    prompt,
    whole_row,
    /// Under CompatVersion::v1: the first `fraction` of a seeded shuffle.
    shuffle,
  };

  /// For each row, whether it is held out.
  std::vector<bool> held_out_mask(const RowKeys& keys) const;
  /// Moves `fraction` just far enough that each side has one of `keys`. If a shared prompt
  /// would take far too many along, splits by the whole row. Returns whether anything changed, and
  /// throws if nothing can help.
  bool ensure_both_sides(const RowKeys& keys);
  /// Sets `rows` and `digest`.
  void count(const RowKeys& keys);
  /// Marks the rows that were counted, even if others have been appended. Throws an Error unless
  /// all are there.
  std::vector<bool> recover_mask(const RowKeys& keys) const;

  By by = By::nothing;
  std::uint64_t seed = 0;
  double fraction = 0;
  /// The number of held-out rows, and one hash of them all in any order.
  std::int64_t rows = 0;
  std::uint64_t digest = 0;
};

}  // namespace kbit::train
