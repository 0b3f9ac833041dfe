// Dequantization of packed weights, and LLM.int8's quantization of activations.
#pragma once

#include "backend/cuda/kernels/vec8.h"
#include "backend/cuda/kernels/weights.h"
#include "quant/int8.h"

namespace kbit::cuda {

inline constexpr float kInt8Step = 1.0F / 127;

/// Dequantizes the eight weights at `col` to float32. The padding reads as zeros.
KBIT_DEVICE Vec8 load_weights(const PackedMatrix& matrix, int row, int col) {
  if (matrix.layout == Layout::dense)
    return load_aligned(matrix.as_rows().at(row, col), matrix.dtype);
  Vec8 weights;
  const std::int64_t index = matrix.vec8_index(row, col);
  if (matrix.layout == Layout::int8) {
    const std::uint64_t codes = reinterpret_cast<const std::uint64_t*>(matrix.data)[index];
    const float scale = matrix.scales[row];
    each([&](int i) {
      weights[i] = static_cast<float>(static_cast<std::int8_t>(codes >> 8 * i)) * scale * kInt8Step;
    });
    return weights;
  }
  const std::uint32_t codes = reinterpret_cast<const std::uint32_t*>(matrix.data)[index];
  const float scale = matrix.scales[matrix.scale_index(row, col)];
  // The first of two codes is the high half of their byte.
  each([&](int i) { weights[i] = matrix.book[codes >> 4 * (i ^ 1) & 15] * scale; });
  return weights;
}

/// Quantizes one row of values by the rules of quant::quantize_row.
class Int8Row {
 public:
  Int8Row() = default;
  template <class ThreadGroup>
  KBIT_DEVICE Int8Row(ThreadGroup& threads, const Rows& x, int row, int cols, float threshold)
      : threshold_(threshold > 0 ? rounded(threshold, DType::float16) : NAN) {
    for_each_vec8(threads, cols, [&](int col) {
      const Vec8 values = load_vec8(x, row, col, cols);
      each([&](int i) { scale_ = Max()(scale_, fabsf(ordinary(values[i]))); });
    });
    scale_ = threads.reduce(scale_, Max());
    factor_ = 1 / scale_ * 127;
  }

  KBIT_DEVICE float scale() const { return scale_; }
  KBIT_DEVICE float step() const { return scale_ * quant::kActivationStep; }
  KBIT_DEVICE bool is_outlier(float x) const {
    return fabsf(rounded(x, DType::float16)) >= threshold_;
  }
  KBIT_DEVICE float code(float x) const {
    const float scaled = ordinary(x) * factor_;
    return is_finite(scaled) ? rintf(scaled) : 0;
  }
  /// The value that LLM.int8's matmul uses in place of `x`.
  KBIT_DEVICE float seen(float x) const { return is_outlier(x) ? x : code(x) * step(); }

 private:
  KBIT_DEVICE float ordinary(float x) const {
    return is_outlier(x) ? 0 : rounded(x, DType::float16);
  }

  float threshold_ = NAN;
  float scale_ = 0;
  float factor_ = 0;
};

}  // namespace kbit::cuda
