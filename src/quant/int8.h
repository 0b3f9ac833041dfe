// LLM.int8 matrices (Dettmers et al., 2022) in bitsandbytes' own layout, and the plain code that
// defines their arithmetic.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace kbit::quant {

/// Weight (r, c) is `codes[r * cols + c] * scales[r] * (1 / 127)`.
struct Int8Matrix {
  std::int64_t rows = 0;
  std::int64_t cols = 0;
  std::vector<std::int8_t> codes;
  /// Each row's largest magnitude.
  std::vector<float> scales;

  /// Sets the shape and makes room for it, reusing the memory of an earlier one.
  void reshape(std::int64_t new_rows, std::int64_t new_cols);
};

/// An activation is its code times its token's scale times this. It stands for 1 / 127, and is off
/// by 2e-5 because bitsandbytes on a CPU has 6.200124e-5 for 1 / 127².
inline constexpr float kActivationStep = 127 * 6.200124e-5F;

/// Whether an activation is multiplied in floating point, unquantized. A threshold of 0 means
/// never.
bool is_outlier(float value, float threshold);

/// Quantizes a row of weights or activations as bitsandbytes does on a CPU, through float16, and
/// returns its scale. Outliers get the code 0.
float quantize_row(std::span<const float> values, float threshold, std::int8_t* codes);

void dequantize_row(const Int8Matrix& matrix, std::int64_t row, std::span<float> weights);
/// Dequantizes whole rows, from row `first` on.
void dequantize_rows(const Int8Matrix& matrix, std::int64_t first, std::span<float> weights);

/// The orders in which old releases of bitsandbytes saved codes, numbered as `weight_format` is.
enum class Int8Order { rows, col32, col_turing, col_ampere };

/// The shape, with its padding, that a matrix has when saved in `order`.
std::vector<std::int64_t> saved_shape(Int8Order order, std::int64_t rows, std::int64_t cols);
/// Fills the codes of `matrix` from those saved in `order`.
void read_codes(Int8Order order, const std::int8_t* saved, Int8Matrix& matrix);
/// Copies one row out of the codes of `rows` rows that are saved in `order`.
void read_row_codes(Int8Order order, const std::int8_t* saved, std::int64_t rows, std::int64_t row,
                    std::span<std::int8_t> codes);

}  // namespace kbit::quant
