#include "backend/host_backend.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <new>

#include "base/error.h"
#include "base/pages.h"

namespace kbit {

std::shared_ptr<std::byte> allocate_host(size_t bytes) {
  if (bytes >= Pages::kHugePage) {
    const auto pages = std::make_shared<Pages>(bytes, Pages::Size::huge);
    return {pages, pages->data()};
  }
  constexpr std::align_val_t kLine{64};
  return {static_cast<std::byte*>(::operator new(bytes, kLine)),
          [](std::byte* memory) { ::operator delete(memory, kLine); }};
}

Tensor HostBackend::temporary(DType dtype, std::int64_t rows, std::int64_t cols) {
  const size_t bytes = std::bit_ceil(std::max<size_t>(rows * cols * size_of(dtype), 64));
  auto& buffers = buffers_[std::countr_zero(bytes)];
  const auto free = std::ranges::find_if(buffers, [](auto& b) { return b.use_count() == 1; });
  return {*this, free != buffers.end() ? *free : buffers.emplace_back(allocate_host(bytes)), dtype,
          rows, cols};
}

Tensor HostBackend::allocate(DType dtype, std::int64_t rows, std::int64_t cols) {
  return {*this, allocate_host(rows * cols * size_of(dtype)), dtype, rows, cols};
}

Tensor HostBackend::borrow(const HostMatrix& table, std::shared_ptr<const void> owner) {
  std::shared_ptr<std::byte> memory(owner, const_cast<std::byte*>(table.data));
  return {*this, std::move(memory), table.dtype, table.rows, table.cols};
}

void HostBackend::write(const Tensor& target, const void* source) {
  std::copy_n(static_cast<const std::byte*>(source), target.bytes(), target.data<std::byte>());
}

void HostBackend::read(const Tensor& source, void* target) {
  std::copy_n(source.data<std::byte>(), source.bytes(), static_cast<std::byte*>(target));
}

Tensor HostBackend::take_rows(const Tensor& table, const Tensor& indices) {
  const HostMatrix source{table.data<std::byte>(), table.dtype(), table.rows(), table.cols()};
  Tensor y = temporary(DType::float32, indices.rows(), table.cols());
  for (std::int64_t row = 0; row < y.rows(); ++row) {
    const std::int32_t index = *indices.data<std::int32_t>(row);
    KBIT_CHECK(index >= 0 && index < table.rows());
    convert(source.row(index), table.dtype(), y.data<float>(row), DType::float32, table.cols());
  }
  return y;
}

Tensor HostBackend::rotary_table(const BatchLayout& layout, const Rotary& rotary) {
  const std::int64_t pairs = rotary.frequencies.cols();
  Tensor table = temporary(DType::float32, layout.positions.rows(), 2 * pairs);
  for (std::int64_t row = 0; row < table.rows(); ++row) {
    const auto position = static_cast<float>(*layout.positions.data<std::int32_t>(row));
    const bool is_long = rotary.frequencies.rows() > 1 &&
                         *layout.lengths.data<std::int32_t>(row) > rotary.switch_length;
    const float* frequencies = rotary.frequencies.data<float>(is_long ? 1 : 0);
    for (std::int64_t i = 0; i < pairs; ++i) {
      const float angle = position * frequencies[i];
      table.data<float>(row)[i] = std::cos(angle) * rotary.magnitude;
      table.data<float>(row)[pairs + i] = std::sin(angle) * rotary.magnitude;
    }
  }
  return table;
}

}  // namespace kbit
