#include "quant/slicing.h"

#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

namespace kbit::quant {
namespace {

std::vector<std::int64_t> row_numbers(std::span<const Range> runs) {
  std::vector<std::int64_t> numbers;
  for (const Range& run : runs) {
    for (std::int64_t row = run.first; row < run.end(); ++row) numbers.push_back(row);
  }
  return numbers;
}

std::int64_t rows_in(std::span<const Range> runs) {
  std::int64_t count = 0;
  for (const Range& run : runs) count += run.count;
  return count;
}

}  // namespace

QuantScheme without_permutation(QuantScheme scheme) {
  if (!scheme.has_permutation) return scheme;
  scheme.group_size = 1;
  scheme.has_super_blocks = scheme.has_permutation = false;
  return scheme;
}

QuantScheme sliced_scheme(QuantScheme scheme, std::int64_t all_cols, Range cols) {
  if (cols.count == all_cols || scheme.codes == Codes::none) return scheme;
  scheme = without_permutation(scheme);
  // The row's last group may be shorter already.
  const std::int64_t cuts = std::gcd(cols.first, cols.end() == all_cols ? 0 : cols.count);
  const bool has_row_scales = scheme.group_size >= all_cols;
  scheme.group_size = static_cast<int>(
      has_row_scales ? cols.count : std::gcd<std::int64_t>(scheme.group_size, cuts));
  scheme.has_super_blocks = scheme.has_super_blocks && cuts % kSuperBlock == 0;
  return scheme;
}

SlicedMatrix::SlicedMatrix(const QuantizedSource& whole, std::span<const Range> runs, Range columns,
                           const QuantScheme& scheme)
    : QuantizedSource(scheme, rows_in(runs), columns.count),
      whole_(whole),
      runs_(runs.begin(), runs.end()),
      first_col_(columns.first) {
  if (scheme.has_permutation) return;
  const std::span<const std::int32_t> order = whole.column_order();
  sources_.resize(order.size());
  for (size_t i = 0; i < order.size(); ++i) sources_[order[i]] = static_cast<std::int32_t>(i);
}

template <class Visitor>
void SlicedMatrix::for_each_run(Range rows, const Visitor& visit) const {
  std::int64_t start = 0;
  for (const Range& run : runs_) {
    const std::int64_t from = std::max(rows.first, start);
    const std::int64_t to = std::min(rows.end(), start + run.count);
    if (from < to) visit(Range{run.first + from - start, to - from}, from - rows.first);
    start += run.count;
  }
}

void SlicedMatrix::copy_columns(const ConstQuantizedRow& from, const QuantizedRow& to) const {
  const QuantScheme& own = scheme();
  const auto source_of = [&](std::int64_t col) -> std::int64_t {
    return sources_.empty() ? first_col_ + col : sources_[first_col_ + col];
  };
  if (sources_.empty()) {
    std::copy_n(from.codes + first_col_, cols(), to.codes);
  } else {
    for (std::int64_t col = 0; col < cols(); ++col) to.codes[col] = from.codes[source_of(col)];
  }
  const std::int64_t groups = own.groups(cols());
  for (std::int64_t group = 0; group < groups; ++group) {
    const std::int64_t source = source_of(group * own.group_size) / whole_.scheme().group_size;
    to.scales[group] = from.scales[source];
    if (own.has_offset) to.offsets[group] = from.offsets[source];
  }
  if (!own.has_super_blocks) return;
  const std::int64_t first = first_col_ / kSuperBlock;
  std::copy_n(from.scale_steps + first, cols() / kSuperBlock, to.scale_steps);
  if (own.has_offset) std::copy_n(from.offset_steps + first, cols() / kSuperBlock, to.offset_steps);
}

void SlicedMatrix::fill(Range rows, QuantizedRows& out, std::int64_t at) const {
  const bool has_whole_rows = cols() == whole_.cols() && scheme() == whole_.scheme();
  QuantizedRows wide;
  for_each_run(rows, [&](Range run, std::int64_t place) {
    if (has_whole_rows) return whole_.fill(run, out, at + place);
    whole_.read(run, wide);
    for (std::int64_t row = 0; row < run.count; ++row)
      copy_columns(std::as_const(wide)[row], out[at + place + row]);
  });
}

std::span<const std::int32_t> SlicedMatrix::column_order() const {
  return scheme().has_permutation ? whole_.column_order() : std::span<const std::int32_t>();
}

void SlicedMatrix::page_in(Range rows) const {
  for_each_run(rows, [&](Range run, std::int64_t /*place*/) { whole_.page_in(run); });
}

void SlicedMatrix::page_out(Range rows) const {
  for_each_run(rows, [&](Range run, std::int64_t /*place*/) { whole_.page_out(run); });
}

Int8Matrix slice(const Int8Matrix& whole, std::span<const Range> rows, Range cols,
                 std::int64_t padding) {
  const std::vector<std::int64_t> sources = row_numbers(rows);
  Int8Matrix part;
  part.reshape(std::ssize(sources), cols.count + padding);
  for (std::int64_t row = 0; row < part.rows; ++row) {
    part.scales[row] = whole.scales[sources[row]];
    std::copy_n(&whole.codes[sources[row] * whole.cols + cols.first], cols.count,
                &part.codes[row * part.cols]);
  }
  return part;
}

}  // namespace kbit::quant
