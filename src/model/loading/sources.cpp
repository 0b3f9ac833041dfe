#include "model/loading/sources.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <utility>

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

/// The standard deviation of dummy weights.
constexpr float kDummySpread = 0.02F;
constexpr std::int64_t kDummyBytes = 1 << 16;

/// Each row's codes are a run of `bytes`, which has 2 * kDummyBytes. All groups have one scale.
class DummyCodes final : public quant::QuantizedSource {
 public:
  DummyCodes(const QuantScheme& scheme, std::int64_t rows, std::int64_t cols,
             const std::uint8_t* bytes, std::uint64_t seed)
      : QuantizedSource(scheme, rows, cols),
        bytes_(bytes),
        seed_(seed),
        // Without their lowest bit, no E4M3 code is NaN.
        mask_(scheme.codes == Codes::e4m3 ? 0xFE : (1 << scheme.bits) - 1),
        order_(scheme.has_permutation ? cols : 0) {
    std::iota(order_.rbegin(), order_.rend(), 0);
    double sum = 0;
    double squares = 0;
    for (int byte = 0; byte < 256; ++byte) {
      const double value = code_values(scheme)[byte & mask_];
      sum += value;
      squares += value * value;
    }
    const double mean = scheme.has_offset ? sum / 256 : 0;
    // A power of two is exact in every type that a back end may hold scales in.
    scale_ = static_cast<float>(
        std::exp2(std::round(std::log2(kDummySpread / std::sqrt(squares / 256 - mean * mean)))));
    offset_ = static_cast<float>(-mean * scale_);
  }

  void fill(Range rows, quant::QuantizedRows& out, std::int64_t at) const override {
    const std::int64_t groups = scheme().groups(cols());
    const std::uint8_t mask = mask_;
    for (std::int64_t row = rows.first; row < rows.end(); ++row) {
      const quant::QuantizedRow own = out[at + row - rows.first];
      for (std::int64_t col = 0; col < cols(); col += kDummyBytes) {
        const std::uint8_t* run = bytes_ + mix_bits(seed_ + row * cols() + col) % kDummyBytes;
        std::transform(run, run + std::min(kDummyBytes, cols() - col), own.codes + col,
                       [mask](std::uint8_t byte) { return byte & mask; });
      }
      std::fill_n(own.scales, groups, scale_);
      if (own.offsets != nullptr) std::fill_n(own.offsets, groups, offset_);
      if (own.scale_steps != nullptr) std::fill_n(own.scale_steps, cols() / kSuperBlock, scale_);
      if (own.offset_steps != nullptr) std::fill_n(own.offset_steps, cols() / kSuperBlock, offset_);
    }
  }

  std::span<const std::int32_t> column_order() const override { return order_; }

 private:
  const std::uint8_t* bytes_;
  std::uint64_t seed_;
  std::uint8_t mask_;
  std::vector<std::int32_t> order_;
  float scale_ = 0;
  float offset_ = 0;
};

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
  if (tensor_.gathered) {
    std::vector<float> values(count * cols());
    tensor_.gathered->read({first_row, count}, values.data());
    cast_.resize(values.size() * size_of(dtype()));
    convert(values.data(), DType::float32, cast_.data(), dtype(), values.size());
    return {cast_.data(), dtype(), count, cols()};
  }
  tensor_.file->release(in_use_);
  const size_t row_bytes = cols() * size_of(tensor_.dtype);
  in_use_ = tensor_.bytes.subspan(first_row * row_bytes, count * row_bytes);
  tensor_.file->populate(in_use_);
  if (tensor_.dtype == dtype()) return {in_use_.data(), dtype(), count, cols()};

  cast_.resize(count * cols() * size_of(dtype()));
  convert(in_use_.data(), tensor_.dtype, cast_.data(), dtype(), count * cols());
  return {cast_.data(), dtype(), count, cols()};
}

CastSource::CastSource(std::unique_ptr<WeightSource> source, DType dtype)
    : WeightSource(dtype, source->rows(), source->cols()), source_(std::move(source)) {}

HostMatrix CastSource::read(std::int64_t first_row, std::int64_t count) {
  check_interrupt();
  const HostMatrix band = source_->read(first_row, count);
  band_.resize(count * cols() * size_of(dtype()));
  convert(band.data, band.dtype, band_.data(), dtype(), count * cols());
  return {band_.data(), dtype(), count, cols()};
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

std::shared_ptr<const quant::QuantizedSource> DummyWeights::quantized(const QuantScheme& scheme,
                                                                      std::int64_t rows,
                                                                      std::int64_t cols) {
  while (std::ssize(random_bytes_) < 2 * kDummyBytes)
    random_bytes_.push_back(static_cast<std::uint8_t>(random_.below(256)));
  return std::make_shared<DummyCodes>(scheme, rows, cols, random_bytes_.data(),
                                      mix_bits(random_.below(1 << 30)));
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
    for (float& value : fresh) value = kDummySpread * random_.normal();
    pool.resize((count + kStarts) * element);
    convert(fresh.data(), DType::float32, &pool[filled * element], dtype, fresh.size());
  }
  return &pool[random_.below(kStarts) * element];
}

}  // namespace kbit
