// Shards of a matrix that was quantized whole. They dequantize to exactly its values.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "base/range.h"
#include "quant/int8.h"
#include "quant/quantized_source.h"

namespace kbit::quant {

/// The scheme with the columns in the order of the inputs. If that scatters the groups, each column
/// becomes a group of its own.
QuantScheme without_permutation(QuantScheme scheme);
/// The scheme of some columns of a matrix: its groups are the largest that no cut falls inside.
QuantScheme sliced_scheme(QuantScheme scheme, std::int64_t all_cols, Range cols);

/// A view of some columns of some runs of rows. `whole` must outlive it.
class SlicedMatrix final : public QuantizedSource {
 public:
  /// `scheme` is what `sliced_scheme` gives, with or without the permutation.
  SlicedMatrix(const QuantizedSource& whole, std::span<const Range> runs, Range columns,
               const QuantScheme& scheme);

  void fill(Range rows, QuantizedRows& out, std::int64_t at) const override;
  std::span<const std::int32_t> column_order() const override;
  void page_in(Range rows) const override;
  void page_out(Range rows) const override;

 private:
  /// Calls `visit(run, place)` for each run of the whole's rows in `rows`, with its place in them.
  template <class Visitor>
  void for_each_run(Range rows, const Visitor& visit) const;
  void copy_columns(const ConstQuantizedRow& from, const QuantizedRow& to) const;

  const QuantizedSource& whole_;
  std::vector<Range> runs_;
  std::int64_t first_col_;
  /// If a permutation is undone: for each input, its column in the whole's codes.
  std::vector<std::int32_t> sources_;
};

/// Copies some columns of some runs of rows. Rows keep their scales, and end in `padding` more
/// columns of zeros.
Int8Matrix slice(const Int8Matrix& whole, std::span<const Range> rows, Range cols,
                 std::int64_t padding);

}  // namespace kbit::quant
