// Dequantization of packed weights, and LLM.int8's quantization of activations.
#pragma once

#include "backend/cuda/kernels/packed_matrix.h"
#include "backend/cuda/kernels/vec8.h"
#include "quant/int8.h"

namespace kbit::cuda {

inline constexpr float kInt8Step = 1.0F / 127;

/// What small_e4m3 leaves out of a value: the difference between the biases of the exponents.
inline constexpr float kE4m3Factor = 0x1p120F;

/// The value of the E4M3 code in a byte of `word`, divided by kE4m3Factor. Subnormal codes become
/// subnormal floats. The codes for NaN do not become NaN, so packing marks their rows instead.
KBIT_DEVICE float small_e4m3(std::uint32_t word, int byte) {
  const auto top = static_cast<std::int32_t>(word << (24 - 8 * byte));
  return as_float(static_cast<std::uint32_t>(top >> 4) & 0x87F00000U);
}

/// The values of the eight codes at `col`, before any zero point or scale.
KBIT_DEVICE Vec8 load_code_values(const PackedMatrix& matrix, int row, int col) {
  Vec8 values;
  if (code_bits(matrix.layout) == 8) {
    const auto codes = *reinterpret_cast<const std::uint64_t*>(matrix.codes_at(row, col));
    if (matrix.layout == Layout::grouped_e4m3) {
      each([&](int i) {
        values[i] =
            small_e4m3(static_cast<std::uint32_t>(codes >> i / 4 * 32), i % 4) * kE4m3Factor;
      });
    } else if (matrix.layout == Layout::int8) {
      each([&](int i) { values[i] = static_cast<std::int8_t>(codes >> 8 * i); });
    } else {
      each([&](int i) { values[i] = static_cast<std::uint8_t>(codes >> 8 * i); });
    }
    return values;
  }
  const auto codes = *reinterpret_cast<const std::uint32_t*>(matrix.codes_at(row, col));
  if (matrix.book != nullptr) {
    each([&](int i) { values[i] = matrix.book[codes >> 4 * (i ^ 1) & 15]; });
    return values;
  }
  const int count = code_bits(matrix.layout) - 4;
  const int bit = matrix.place_of(row, col).high_bit(count, 0);
  const auto* words = reinterpret_cast<const std::uint32_t*>(matrix.high_bits_at(row, col));
  const std::uint32_t high_bits = count == 0 ? 0 : words[bit / 8] >> bit % 8;
  each([&](int i) {
    const std::uint32_t high = high_bits >> (i / 2 * 8 + i % 2 * count) & ((1U << count) - 1);
    values[i] = static_cast<float>(high << 4 | (codes >> 4 * (i ^ 1) & 15));
  });
  return values;
}

/// The scale of a place, or with a `distance` of kPanelRows its offset.
KBIT_DEVICE float load_group_value(const PackedMatrix& matrix, int row, int col, int distance) {
  float value =
      load_value(matrix.group_values(), 0, matrix.group_index(matrix.groups, row, col) + distance);
  if (const auto* multiples = reinterpret_cast<const std::int8_t*>(matrix.multiples.data))
    value *= multiples[matrix.group_index(matrix.multiples, row, col) + distance];
  return value * matrix.scales[row];
}

/// Dequantizes the eight weights at `col` to float32. The padding reads as zeros.
KBIT_DEVICE Vec8 load_weights(const PackedMatrix& matrix, int row, int col) {
  if (matrix.layout == Layout::dense)
    return load_aligned(matrix.as_rows().at(row, col), matrix.dtype);
  Vec8 weights = load_code_values(matrix, row, col);
  if (has_groups(matrix.layout)) {
    const float scale = load_group_value(matrix, row, col, 0);
    const float offset = matrix.has_offset ? load_group_value(matrix, row, col, kPanelRows) : 0;
    each([&](int i) {
      weights[i] = col + i < matrix.cols ? (weights[i] - matrix.zero_point) * scale + offset : 0;
    });
  } else {
    const float scale = matrix.scales[row];
    each([&](int i) { weights[i] = weights[i] * scale * kInt8Step; });
  }
  return weights;
}

/// The eight values of a row of `x` that the weights at `col` multiply. The padding reads as zeros.
KBIT_DEVICE Vec8 load_inputs(const PackedMatrix& matrix, const Rows& x, int row, int col) {
  if (matrix.order == nullptr) return load_vec8(x, row, col, matrix.cols);
  Vec8 values;
  each([&](int i) {
    values[i] = col + i < matrix.cols ? load_value(x, row, matrix.order[col + i]) : 0;
  });
  return values;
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
