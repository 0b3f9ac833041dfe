// The train and held-out split, stored in a form that identifies the rows without containing them.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "train/data/row_kind.h"
#include "train/data/sample.h"

namespace kbit::train {

/// Continues `hash` with `text`. Stored splits and digests depend on this function.
std::uint64_t hash_text(std::uint64_t hash, std::string_view text);

/// Hashes of a row, which depend neither on its file's format nor on the tokenizer.
struct RowKey {
  explicit RowKey(const Sample& sample);

  /// The hash of everything before the first answer, or of the whole text if there is no prompt.
  std::uint64_t prompt;
  std::uint64_t whole;
};

/// The keys in file order. An unusable row has none.
using RowKeys = std::vector<std::optional<RowKey>>;

struct Split {
  enum class By {
    nothing,
    /// The held-out rows came in files of their own.
    files,
    /// The seed and the prompt's or whole row's hash map a row to [0, 1). Rows below `fraction` are
    /// held out.
    prompt,
    whole_row,
    /// CompatVersion::v1 holds out the first `fraction` of a seeded shuffle.
    shuffle,
  };

  /// Returns, for each row, whether it is held out.
  std::vector<bool> held_out_mask(const RowKeys& keys) const;
  /// Adjusts `fraction` just enough that each side gets a row. If a common prompt would hold out
  /// far too many rows, it splits by whole rows instead. Returns whether anything changed, and
  /// throws if the rows cannot be split.
  bool ensure_both_sides(const RowKeys& keys);
  /// Sets `rows` and `digest`.
  void count(const RowKeys& keys);
  /// Returns the mask of the rows that were held out originally, even if others have been appended
  /// since. Throws an Error if any is missing.
  std::vector<bool> recover_mask(const RowKeys& keys) const;

  By by = By::nothing;
  std::uint64_t seed = 0;
  double fraction = 0;
  /// The number of held-out rows, and an order-independent hash of them.
  std::int64_t rows = 0;
  std::uint64_t digest = 0;
  /// How the rows were read for their keys, and the size of the sample that was split (0 for all).
  RowKind kind = RowKind::answers;
  std::int64_t max_samples = 0;
};

}  // namespace kbit::train
