// Under tensor parallelism, the gradient of a replicated value is the sum of the ranks' gradients.
// That holds for parameters too, so no layer has to know which of its parameters are replicated.
#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "ops/ops.h"

namespace kbit::ops {

Value all_reduce_sum(Tape& tape, Value x, Group& ranks) {
  if (ranks.size() == 1) return x;
  ranks.all_reduce_sum(x.data);
  // Another rank's term may need a gradient even if this one's does not, and all ranks must make
  // the same collective calls.
  if (tape.is_on()) tape.record_change(x, [&ranks](const Tensor& dy) { ranks.all_reduce_sum(dy); });
  return x;
}

Value all_gather_columns(Tape& tape, const Value& x, std::span<const std::int64_t> widths,
                         Group& ranks) {
  if (ranks.size() == 1) return x;
  Backend& backend = x.data.backend();
  const std::int64_t rows = x.data.rows();
  const std::int64_t widest = std::ranges::max(widths);
  const Tensor parts = backend.temporary(DType::float32, ranks.size(), rows * widest);
  const auto part_of = [&](int rank) {
    return View(parts.slice(rank, 1).reshaped(rows, widest), 0, widths[rank]);
  };
  if (x.data.cols() < widest) backend.clear(parts.slice(ranks.rank(), 1));
  backend.copy(x.data, part_of(ranks.rank()), Into::replace);
  ranks.all_gather(parts);

  Value y{backend.temporary(DType::float32, rows, std::reduce(widths.begin(), widths.end()))};
  std::int64_t column = 0;
  for (int rank = 0; rank < ranks.size(); column += widths[rank++])
    backend.copy(part_of(rank), {y.data, column, widths[rank]}, Into::replace);
  if (!tape.needs_grad(x)) return y;
  const std::int64_t first = std::reduce(widths.begin(), widths.begin() + ranks.rank());
  tape.record(y, [dx = GradientSlot(x), first, count = x.data.cols()](const Tensor& dy) {
    const auto [target, into] = dx.open(dy.backend());
    dy.backend().copy({dy, first, count}, target, into);
  });
  return y;
}

Value with_shared_int8_scale(Tape& tape, const Value& x, float threshold, Group& ranks) {
  Backend& backend = x.data.backend();
  const std::int64_t rows = x.data.rows();
  const Tensor scales = backend.temporary(DType::float32, rows, kScaleColumns);
  if (rows > 0) {
    const std::vector<float> values = backend.download<float>(x.data);
    std::vector<float> largest(rows * ranks.size());
    for (std::int64_t row = 0; row < rows; ++row) {
      float& own = largest[ranks.rank() * rows + row];
      for (const float value : std::span(values).subspan(row * x.data.cols(), x.data.cols())) {
        if (std::fabs(value) > own && !quant::is_outlier(value, threshold)) own = std::fabs(value);
      }
    }
    const Tensor parts = backend.temporary(DType::float32, ranks.size(), rows);
    backend.write(parts, largest.data());
    ranks.all_gather(parts);
    backend.read(parts, largest.data());
    std::vector<float> columns(rows * kScaleColumns);
    for (std::int64_t i = 0; i < std::ssize(largest); ++i) {
      float& common = columns[i % rows * kScaleColumns];
      common = std::max(common, largest[i]);
    }
    backend.write(scales, columns.data());
  }
  return concat_columns(tape, std::array{x, Value{scales}});
}

}  // namespace kbit::ops
