#pragma once

#include <cstdint>

#include "backend/cpu/cpu_backend.h"

namespace kbit::cpu {

/// GPTQ's Hessian: Σ x·xᵀ over the inputs of a matrix. Only the upper triangle is kept. Copies
/// share their memory.
class Hessian {
 public:
  explicit Hessian(std::int64_t cols);
  static std::uint64_t bytes_for(std::int64_t cols);

  std::int64_t cols() const { return cols_; }
  std::int64_t tokens() const { return tokens_; }
  /// Floats from one row to the next.
  std::int64_t step() const { return step_; }
  float* row(std::int64_t index) const {
    return reinterpret_cast<float*>(memory_->data()) + index * step_;
  }

  /// `x` is [tokens, cols].
  void add(CpuBackend& backend, const Tensor& x);
  /// Adds `factor` times the outer products of `count` rows of `x`, in the columns from `first` on.
  void add_outer_products(CpuBackend& backend, Strided x, std::int64_t count, std::int64_t first,
                          float factor) const;

 private:
  std::int64_t cols_;
  std::int64_t step_;
  std::int64_t tokens_ = 0;
  std::shared_ptr<Pages> memory_;
};

/// Calls `visit(row, col)` for a whole matrix, in an order that suits transposing it.
template <class Visitor>
void for_each_in_tiles(std::int64_t rows, std::int64_t cols, const Visitor& visit) {
  constexpr std::int64_t kTile = 16;
  for (std::int64_t first = 0; first < cols; first += kTile) {
    const std::int64_t end = std::min(cols, first + kTile);
    for (std::int64_t row = 0; row < rows; ++row) {
      for (std::int64_t col = first; col < end; ++col) visit(row, col);
    }
  }
}

}  // namespace kbit::cpu
