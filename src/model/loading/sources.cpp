#include "model/loading/sources.h"

#include <algorithm>
#include <cstring>

#include "base/interrupt.h"
#include "nn/sharding.h"

namespace kbit {
namespace {

template <size_t Size>
void copy_columns(const HostMatrix& from, std::int64_t first, std::int64_t count, std::byte* to) {
  // A few rows at a time, so that both sides use whole cache lines.
  constexpr std::int64_t kRows = 16;
  for (std::int64_t top = 0; top < from.rows; top += kRows) {
    for (std::int64_t col = 0; col < count; ++col) {
      for (std::int64_t row = top; row < std::min(top + kRows, from.rows); ++row) {
        std::memcpy(to + (col * from.rows + row) * Size,
                    from.data + (row * from.cols + first + col) * Size, Size);
      }
    }
  }
}

}  // namespace

std::vector<float> read_all(WeightSource& source) {
  std::vector<float> values(source.rows() * source.cols());
  source.for_each_band(1, [&](std::int64_t first, const HostMatrix& band) {
    convert(band.data, band.dtype, &values[first * band.cols], DType::float32,
            band.rows * band.cols);
  });
  return values;
}

StoredSource::StoredSource(const StoredTensor& tensor, DType dtype, std::int64_t rows,
                           std::int64_t cols)
    : WeightSource(dtype, rows, cols), tensor_(tensor) {}

StoredSource::~StoredSource() {
  tensor_.file->release(in_use_);
}

HostMatrix StoredSource::read(std::int64_t first_row, std::int64_t count) {
  check_interrupt();
  tensor_.file->release(in_use_);
  const size_t row_bytes = cols() * size_of(tensor_.dtype);
  in_use_ = tensor_.bytes.subspan(first_row * row_bytes, count * row_bytes);
  tensor_.file->populate(in_use_);
  if (tensor_.dtype == dtype()) return {in_use_.data(), dtype(), count, cols()};

  cast_.resize(count * cols() * size_of(dtype()));
  convert(in_use_.data(), tensor_.dtype, cast_.data(), dtype(), count * cols());
  return {cast_.data(), dtype(), count, cols()};
}

SlicedSource::SlicedSource(WeightSource& whole, std::span<const Range> runs, Range columns)
    : WeightSource(whole.dtype(), total_count(runs), columns.count),
      whole_(whole),
      runs_(runs),
      first_col_(columns.first) {}

HostMatrix SlicedSource::read(std::int64_t first_row, std::int64_t count) {
  if (runs_.size() == 1 && cols() == whole_.cols())
    return whole_.read(runs_[0].first + first_row, count);
  const size_t element = size_of(dtype());
  band_.resize(count * cols() * element);
  std::byte* next = band_.data();
  std::int64_t start = 0;
  for (const Range& run : runs_) {
    const std::int64_t from = std::max(first_row - start, std::int64_t{0});
    const std::int64_t to = std::min(first_row + count - start, run.count);
    start += run.count;
    if (from >= to) continue;
    RowRange part(whole_, run.first + from, to - from);
    part.for_each_band(1, [&](std::int64_t /*first*/, const HostMatrix& band) {
      for (std::int64_t row = 0; row < band.rows; ++row)
        next = std::copy_n(band.row(row) + first_col_ * element, cols() * element, next);
    });
  }
  return {band_.data(), dtype(), count, cols()};
}

TransposedSource::TransposedSource(std::unique_ptr<WeightSource> source)
    : WeightSource(source->dtype(), source->cols(), source->rows()),
      source_(std::move(source)),
      whole_(source_->read(0, source_->rows())) {}

HostMatrix TransposedSource::read(std::int64_t first_row, std::int64_t count) {
  band_.resize(count * cols() * size_of(dtype()));
  (size_of(dtype()) == 2 ? copy_columns<2> : copy_columns<4>)(whole_, first_row, count,
                                                              band_.data());
  return {band_.data(), dtype(), count, cols()};
}

const std::byte* DummyWeights::take(DType dtype, std::int64_t count) {
  std::vector<std::byte>& pool = pools_[dtype];
  check_interrupt();
  // Each band starts somewhere else in the pool, so that no two are alike.
  constexpr std::int64_t kStarts = 1 << 16;
  const size_t element = size_of(dtype);
  const size_t filled = pool.size() / element;
  if (filled < static_cast<size_t>(count + kStarts)) {
    std::vector<float> fresh(count + kStarts - filled);
    for (float& value : fresh) value = 0.02F * random_.normal();
    pool.resize((count + kStarts) * element);
    convert(fresh.data(), DType::float32, &pool[filled * element], dtype, fresh.size());
  }
  return &pool[random_.below(kStarts) * element];
}

}  // namespace kbit
