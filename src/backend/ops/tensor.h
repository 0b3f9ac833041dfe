// Element-wise operations, copies, gather and scatter, and the dense float32 matmul.
#pragma once

#include <cstdint>
#include <functional>
#include <span>

#include "backend/device.h"

namespace kbit {

/// One row of TensorOps::dropout, from column `first` on, a multiple of four. `y` may be `x`.
void drop_out(std::span<const float> x, float probability, std::uint64_t key, std::int64_t row,
              std::int64_t first, float* y);

class TensorOps : public Device {
 public:
  virtual void copy(const View& from, const View& to, Into into);
  /// A transposed copy that is meant to last.
  Tensor transposed_copy(const Tensor& x);
  /// c = factor * a · b, in float32 whatever the compute type. `c` is not a transposed view.
  virtual void matmul(const View& a, const View& b, float factor, const View& c, Into into);
  /// x * factor + other. `other` may be absent, or one row that is broadcast.
  virtual Tensor scale_add(const Tensor& x, float factor, const Tensor& other);
  /// The element-wise product. `other` may be one row that is broadcast.
  virtual Tensor multiply(const Tensor& x, const Tensor& other);
  /// Multiplies each row of `x` by its value in `factors` [rows, 1], in place.
  virtual void scale_rows(const Tensor& x, const Tensor& factors);
  /// Zeroes each value with this probability, and scales up the others. The mask is a function of
  /// `key` and the value's position, so the same call is also the backward pass.
  virtual Tensor dropout(const Tensor& x, float probability, std::uint64_t key);

  /// The rows of `table` that `indices` [n, 1] names, as float32: an embedding lookup.
  virtual Tensor gather_rows(const Tensor& table, const Tensor& indices);
  /// Adds each row of `dy` to the row of `table` that its index names.
  virtual void scatter_add_rows(const Tensor& dy, const Tensor& indices, const Tensor& table);

  /// A copy in bfloat16 or float16, which only `expand` and `attention_backward` can read.
  virtual Tensor compress(const Tensor& x, DType dtype);
  virtual Tensor expand(const Tensor& compressed) { return compress(compressed, DType::float32); }

 protected:
  /// Calls `body` for each of `rows` rows of about `cols` values. A back end with a thread pool
  /// overrides this, to run the host fallbacks that use it in parallel.
  virtual void for_rows(std::int64_t rows, std::int64_t cols,
                        const std::function<void(std::int64_t row)>& body);
};

}  // namespace kbit
