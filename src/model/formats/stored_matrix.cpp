#include "model/formats/stored_matrix.h"

#include <algorithm>
#include <span>
#include <utility>

#include "base/arithmetic.h"
#include "base/error.h"

namespace kbit {
namespace {

/// The bytes of a tensor that belong to some of a matrix's `all` rows. Several rows may share them.
std::span<const std::byte> bytes_of_rows(const StoredTensor& tensor, Range rows, std::int64_t all) {
  const std::int64_t size = std::ssize(tensor.bytes);
  const std::int64_t first = size * rows.first / all;
  return tensor.bytes.subspan(first, divide_up(size * rows.end(), all) - first);
}

}  // namespace

StoredMatrix::StoredMatrix(StoredType type, std::int64_t rows, std::int64_t cols,
                           std::vector<StoredTensor> tensors, Order order)
    : QuantizedSource(type.scheme, rows, cols),
      type_(std::move(type)),
      tensors_(std::move(tensors)),
      order_(order) {
  KBIT_CHECK(!tensors_.empty());
}

std::uint64_t StoredMatrix::stored_bytes() const {
  std::uint64_t bytes = 0;
  for (const StoredTensor& tensor : tensors_) bytes += tensor.bytes.size();
  return bytes;
}

std::uint64_t StoredMatrix::paged_bytes() const {
  if (order_ != Order::row_major) return stored_bytes();
  return stored_bytes() / divide_up(rows() * cols(), kBandWeights);
}

void StoredMatrix::page_in(Range rows) const {
  if (order_ != Order::row_major && rows.first != 0) return;
  const Range needed = order_ == Order::row_major ? rows : Range{0, this->rows()};
  for (const StoredTensor& tensor : tensors_) {
    if (tensor.file) tensor.file->populate(bytes_of_rows(tensor, needed, this->rows()));
  }
}

void StoredMatrix::page_out(Range rows) const {
  if (order_ != Order::row_major && rows.end() != this->rows()) return;
  const Range used = order_ == Order::row_major ? rows : Range{0, this->rows()};
  for (const StoredTensor& tensor : tensors_) {
    if (tensor.file) tensor.file->release(bytes_of_rows(tensor, used, this->rows()));
  }
}

}  // namespace kbit
