#include "quant/int8.h"

#include <algorithm>
#include <cmath>

#include "base/arithmetic.h"
#include "base/dtype.h"

namespace kbit::quant {
namespace {

/// Where (r, c) lies in its panel of 32 columns.
std::int64_t panel_offset(Int8Order order, std::int64_t r, std::int64_t c) {
  switch (order) {
    case Int8Order::col_turing:
      return r / 8 * 256 + r % 2 * 128 + c / 4 * 16 + r % 8 / 2 * 4 + c % 4;
    case Int8Order::col_ampere:
      return r / 32 * 1024 + (r % 8 / 2 * 8 + r % 32 / 8 * 2 + r % 2) * 32 + c;
    default:
      return r * 32 + c;
  }
}

}  // namespace

void Int8Matrix::reshape(std::int64_t new_rows, std::int64_t new_cols) {
  rows = new_rows;
  cols = new_cols;
  codes.resize(rows * cols);
  scales.resize(rows);
}

bool is_outlier(float value, float threshold) {
  return threshold > 0 && std::fabs(through_float16(value)) >= through_float16(threshold);
}

float quantize_row(std::span<const float> values, float threshold, std::int8_t* codes) {
  const auto ordinary = [&](float x) { return is_outlier(x, threshold) ? 0 : through_float16(x); };
  float scale = 0;
  for (const float x : values) scale = std::isnan(x) ? x : std::max(scale, std::fabs(ordinary(x)));
  const float factor = 1 / scale * 127;
  for (const float x : values) {
    const float scaled = ordinary(x) * factor;
    *codes++ = static_cast<std::int8_t>(std::isfinite(scaled) ? std::nearbyint(scaled) : 0);
  }
  return scale;
}

void dequantize_row(const Int8Matrix& matrix, std::int64_t row, std::span<float> weights) {
  for (std::int64_t c = 0; c < matrix.cols; ++c) {
    weights[c] =
        static_cast<float>(matrix.codes[row * matrix.cols + c]) * matrix.scales[row] * (1.0F / 127);
  }
}

void dequantize_rows(const Int8Matrix& matrix, std::int64_t first, std::span<float> weights) {
  for (; !weights.empty(); weights = weights.subspan(matrix.cols))
    dequantize_row(matrix, first++, weights);
}

std::vector<std::int64_t> saved_shape(Int8Order order, std::int64_t rows, std::int64_t cols) {
  if (order == Int8Order::rows) return {rows, cols};
  if (order == Int8Order::col_turing) rows = round_up(rows, 8);
  if (order == Int8Order::col_ampere) rows = round_up(rows, 32);
  return {rows, round_up(cols, 32)};
}

void read_codes(Int8Order order, const std::int8_t* saved, Int8Matrix& matrix) {
  for (std::int64_t row = 0; row < matrix.rows; ++row) {
    read_row_codes(order, saved, matrix.rows, row,
                   std::span(matrix.codes).subspan(row * matrix.cols, matrix.cols));
  }
}

void read_row_codes(Int8Order order, const std::int8_t* saved, std::int64_t rows, std::int64_t row,
                    std::span<std::int8_t> codes) {
  const std::int64_t cols = std::ssize(codes);
  if (order == Int8Order::rows) {
    std::copy_n(saved + row * cols, cols, codes.begin());
    return;
  }
  const std::int64_t panel = 32 * saved_shape(order, rows, cols)[0];
  for (std::int64_t c = 0; c < cols; ++c)
    codes[c] = saved[c / 32 * panel + panel_offset(order, row, c % 32)];
}

}  // namespace kbit::quant
