#include "model/sources.h"

#include "base/interrupt.h"

namespace kbit {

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

ConstantRow::ConstantRow(float value, DType dtype, std::int64_t cols)
    : WeightSource(dtype, 1, cols), values_(cols * size_of(dtype)) {
  convert(std::vector<float>(cols, value).data(), DType::float32, values_.data(), dtype, cols);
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
    for (float& value : fresh) value = 0.02F * random_.bell();
    pool.resize((count + kStarts) * element);
    convert(fresh.data(), DType::float32, &pool[filled * element], dtype, fresh.size());
  }
  return &pool[random_.below(kStarts) * element];
}

}  // namespace kbit
