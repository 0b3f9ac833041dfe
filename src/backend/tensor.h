#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>

#include "base/dtype.h"

namespace kbit {

class Backend;

/// A shared handle on a row-major [rows, cols] array in a device's memory. Only the back end that
/// made it may dereference `data`; other code uses Device::read, Device::write or Device::on_host.
class Tensor {
 public:
  Tensor() = default;
  Tensor(Backend& backend, std::shared_ptr<std::byte> memory, DType dtype, std::int64_t rows,
         std::int64_t cols)
      : backend_(&backend), memory_(std::move(memory)), dtype_(dtype), rows_(rows), cols_(cols) {}

  explicit operator bool() const { return backend_ != nullptr; }
  Backend& backend() const { return *backend_; }
  DType dtype() const { return dtype_; }
  std::int64_t rows() const { return rows_; }
  std::int64_t cols() const { return cols_; }
  size_t bytes() const { return rows_ * cols_ * size_of(dtype_); }

  /// A view of some rows, sharing their memory.
  Tensor slice(std::int64_t first, std::int64_t count) const {
    std::shared_ptr<std::byte> start(memory_, memory_.get() + first * cols_ * size_of(dtype_));
    return {*backend_, std::move(start), dtype_, count, cols_};
  }

  /// A view of some columns of a tensor with one row.
  Tensor columns(std::int64_t first, std::int64_t count) const {
    std::shared_ptr<std::byte> start(memory_, memory_.get() + first * size_of(dtype_));
    return {*backend_, std::move(start), dtype_, 1, count};
  }

  /// A view of the same elements in another shape.
  Tensor reshaped(std::int64_t rows, std::int64_t cols) const {
    return {*backend_, memory_, dtype_, rows, cols};
  }

  /// The address of a row. Null for an absent tensor.
  template <class T>
  T* data(std::int64_t row = 0) const {
    return reinterpret_cast<T*>(memory_.get()) + row * cols_;
  }

 private:
  Backend* backend_ = nullptr;
  std::shared_ptr<std::byte> memory_;
  DType dtype_ = DType::float32;
  std::int64_t rows_ = 0;
  std::int64_t cols_ = 0;
};

/// A strided view of some columns of a float32 tensor, which may be transposed.
struct View {
  View(const Tensor& whole) : View(whole, 0, whole.cols()) {}
  View(Tensor whole, std::int64_t first, std::int64_t count)
      : tensor(std::move(whole)),
        first_col(first),
        rows(tensor.rows()),
        cols(count),
        row_step(tensor.cols()) {}

  View transposed() const {
    View view = *this;
    std::swap(view.rows, view.cols);
    std::swap(view.row_step, view.col_step);
    return view;
  }

  /// The index of an element in `tensor`.
  std::int64_t offset(std::int64_t row, std::int64_t col) const {
    return first_col + row * row_step + col * col_step;
  }
  /// The address of an element, for the back end.
  float* at(std::int64_t row, std::int64_t col) const {
    return tensor.data<float>() + offset(row, col);
  }

  Tensor tensor;
  std::int64_t first_col;
  std::int64_t rows;
  std::int64_t cols;
  std::int64_t row_step;
  std::int64_t col_step = 1;
};

/// Whether a result overwrites its target or accumulates into it.
enum class Into { replace, add };

}  // namespace kbit
