#pragma once

#include <functional>
#include <memory>

#include "backend/arena.h"
#include "backend/backend.h"

namespace kbit {

/// A row of Backend::dropout from column `first` on, which is a multiple of four. `y` may be `x`.
void drop_out(std::span<const float> x, float share, std::uint64_t key, std::int64_t row,
              std::int64_t first, float* y);

/// Memory aligned to a cache line, uninitialized.
std::shared_ptr<std::byte> allocate_host(size_t bytes);

/// What the back ends that compute in host memory share: memory, and the kernels for which plain
/// loops are fast enough.
class HostBackend : public Backend {
 public:
  Tensor temporary(DType dtype, std::int64_t rows, std::int64_t cols) override;
  void release_unused_memory() override { arena_.trim(); }
  Tensor allocate(DType dtype, std::int64_t rows, std::int64_t cols) override;
  Tensor borrow(const HostMatrix& table, std::shared_ptr<const void> owner) override;
  void write(const Tensor& target, const void* source) override;
  void read(const Tensor& source, void* target) override;
  void clear(const Tensor& target) override;

  Tensor gather_rows(const Tensor& table, const Tensor& indices) override;
  Tensor rope_table(const BatchLayout& layout, const Rope& rope) override;
  void copy(const View& from, const View& to, Into into) override;
  Tensor multiply(const Tensor& x, const Tensor& other) override;
  Tensor dropout(const Tensor& x, float share, std::uint64_t key) override;
  void scatter_add_rows(const Tensor& dy, const Tensor& indices, const Tensor& table) override;
  Tensor moe_route_backward(const Tensor& logits, const Routing& routing, bool renormalize,
                            const Tensor& dy) override;
  std::pair<Tensor, Tensor> moe_combine_backward(const Tensor& y, const Tensor& weights,
                                                 const Tensor& dy) override;

 private:
  /// Calls `body` for each of `rows` rows of about `cols` values, on any threads.
  virtual void for_rows(std::int64_t rows, std::int64_t cols,
                        const std::function<void(std::int64_t row)>& body);

  Arena arena_;
};

}  // namespace kbit
