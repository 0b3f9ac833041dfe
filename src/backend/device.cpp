#include "backend/device.h"

#include "base/os/machine.h"

namespace kbit {

// NOLINTNEXTLINE(performance-unnecessary-value-param): overrides keep the owner.
Tensor Device::borrow(const HostMatrix& table, std::shared_ptr<const void> /*owner*/) {
  Tensor copy = allocate(table.dtype, table.rows, table.cols);
  write(copy, table.data);
  return copy;
}

void Device::clear(const Tensor& target) {
  write(target, std::vector<std::byte>(target.bytes()).data());
}

Choice<std::uint64_t> Device::memory_budget(std::uint64_t max_memory) const {
  return kbit::memory_budget(max_memory);
}

Tensor Device::upload(std::span<const float> values, std::int64_t rows) {
  Tensor tensor = allocate(DType::float32, rows, std::ssize(values) / rows);
  write(tensor, values.data());
  return tensor;
}

Tensor Device::upload(std::span<const std::int32_t> values) {
  Tensor tensor = allocate(DType::int32, std::ssize(values), 1);
  write(tensor, values.data());
  return tensor;
}

}  // namespace kbit
