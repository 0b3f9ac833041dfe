#include "backend/host_backend.h"

#include <algorithm>
#include <cstring>
#include <new>

#include "base/pages.h"

namespace kbit {
namespace {

/// Uninitialized memory, aligned to a cache line.
std::shared_ptr<std::byte> allocate_host(size_t bytes) {
  if (bytes >= Pages::kHugePage) {
    const auto pages = std::make_shared<Pages>(bytes, Pages::Size::huge);
    return {pages, pages->data()};
  }
  constexpr std::align_val_t kLine{64};
  return {static_cast<std::byte*>(::operator new(bytes, kLine)),
          [](std::byte* memory) { ::operator delete(memory, kLine); }};
}

}  // namespace

Tensor HostBackend::temporary(DType dtype, std::int64_t rows, std::int64_t cols) {
  return {*this, arena_.take(rows * cols * size_of(dtype)), dtype, rows, cols};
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

void HostBackend::clear(const Tensor& target) {
  std::memset(target.data<std::byte>(), 0, target.bytes());
}

}  // namespace kbit
