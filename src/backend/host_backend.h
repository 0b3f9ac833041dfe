#pragma once

#include <array>
#include <memory>
#include <vector>

#include "backend/backend.h"

namespace kbit {

/// Memory aligned to a cache line, uninitialized.
std::shared_ptr<std::byte> allocate_host(size_t bytes);

/// What the back ends that compute in host memory share: memory, and the kernels that only copy or
/// run once for a whole forward pass.
class HostBackend : public Backend {
 public:
  Tensor temporary(DType dtype, std::int64_t rows, std::int64_t cols) override;
  Tensor allocate(DType dtype, std::int64_t rows, std::int64_t cols) override;
  Tensor borrow(const HostMatrix& table, std::shared_ptr<const void> owner) override;
  void write(const Tensor& target, const void* source) override;
  void read(const Tensor& source, void* target) override;

  Tensor take_rows(const Tensor& table, const Tensor& indices) override;
  Tensor rotary_table(const BatchLayout& layout, const Rotary& rotary) override;

 private:
  // Buffers of 2^i bytes. One is free when nothing else refers to it.
  std::array<std::vector<std::shared_ptr<std::byte>>, 64> buffers_;
};

}  // namespace kbit
