#include <vector>

#include "backend/ops/host_math.h"
#include "backend/reference/reference_backend.h"

namespace kbit {
namespace {

/// The dequantized weights, row-major.
struct ReferenceMatrix final : Matrix {
  explicit ReferenceMatrix(const MatrixFormat& format) : Matrix(format), values(rows() * cols()) {}
  std::vector<float> values;
};

void round_operands(std::span<float> values, Compute compute) {
  const DType dtype = operand_type(compute);
  std::vector<std::byte> narrow(values.size() * size_of(dtype));
  convert(values.data(), DType::float32, narrow.data(), dtype, values.size());
  convert(narrow.data(), dtype, values.data(), DType::float32, values.size());
}

/// A token's activations as a matmul with such a matrix sees them, after any rounding.
std::vector<float> as_input(std::span<const float> x, const MatrixFormat& format) {
  std::vector<float> seen(x.begin(), x.end());
  if (!format.is_llm_int8()) {
    round_operands(seen, format.compute);
    return seen;
  }
  std::vector<std::int8_t> codes(x.size());
  const float scale = quant::quantize_row(x, format.outlier_threshold, codes.data());
  for (size_t i = 0; i < x.size(); ++i) {
    if (!quant::is_outlier(x[i], format.outlier_threshold)) {
      seen[i] = static_cast<float>(codes[i]) * scale * quant::kActivationStep;
    }
  }
  return seen;
}

}  // namespace

std::shared_ptr<const Matrix> ReferenceBackend::pack(const MatrixFormat& format,
                                                     WeightSource& source) {
  auto matrix = std::make_shared<ReferenceMatrix>(format);
  source.for_each_band(1, [&](auto row, HostMatrix band) {
    convert(band.data, band.dtype, &matrix->values[row * band.cols], DType::float32,
            band.rows * band.cols);
  });
  round_operands(matrix->values, format.compute);
  return matrix;
}

std::shared_ptr<const Matrix> ReferenceBackend::pack(const MatrixFormat& format,
                                                     const quant::Int8Matrix& source,
                                                     std::int64_t first_row) {
  auto matrix = std::make_shared<ReferenceMatrix>(format);
  for (std::int64_t row = 0; row < format.rows; ++row) {
    quant::dequantize_row(source, first_row + row,
                          std::span(matrix->values).subspan(row * source.cols));
  }
  return matrix;
}

std::uint64_t ReferenceBackend::packed_bytes(const MatrixFormat& format) const {
  return format.rows * format.cols * sizeof(float);
}

Tensor ReferenceBackend::squared_row_norms(const Matrix& matrix) {
  std::vector<float> squares;
  for (std::int64_t n = 0; n < matrix.rows(); ++n) {
    const float* row = &static_cast<const ReferenceMatrix&>(matrix).values[n * matrix.cols()];
    squares.push_back(static_cast<float>(host_math::dot(row, row, matrix.cols())));
  }
  return upload(squares);
}

Tensor ReferenceBackend::linear(const Tensor& x, std::span<const Weights> group,
                                const LinearOptions& options) {
  Tensor y = temporary(DType::float32, x.rows(), linear_width(x, group, options));
  const Tensor input = options.norm != nullptr ? normalize(x, *options.norm) : x;
  for (std::int64_t row = 0; row < x.rows(); ++row) {
    std::vector<double> sums;
    for (const auto& [matrix, bias, gain] : group) {
      const std::vector<float>& w = static_cast<const ReferenceMatrix&>(*matrix).values;
      const auto seen =
          as_input({input.data<float>(row), input.data<float>(row + 1)}, matrix->format());
      for (std::int64_t n = 0; n < matrix->rows(); ++n) {
        sums.push_back(host_math::dot(seen.data(), &w[n * x.cols()], x.cols()) *
                           (gain ? gain.data<float>()[n] : 1) +
                       (bias ? bias.data<float>()[n] : 0));
      }
    }
    for (std::int64_t n = 0; n < y.cols(); ++n) {
      double value = host_math::activated(options.activation, sums[n]);
      if (options.gated) value *= sums[y.cols() + n];
      value = host_math::softcapped(value, options.softcap);
      if (options.residual) value += options.residual.data<float>(row)[n];
      y.data<float>(row)[n] = static_cast<float>(value);
    }
  }
  return y;
}

void ReferenceBackend::linear_backward(const Tensor& dy, std::span<const Weights> group,
                                       const Tensor& dx, Into into) {
  for (std::int64_t row = 0; row < dx.rows(); ++row) {
    std::vector<double> sums(dx.cols());
    const float* d = dy.data<float>(row);
    for (const auto& [matrix, bias, gain] : group) {
      const float* w = static_cast<const ReferenceMatrix&>(*matrix).values.data();
      for (std::int64_t n = 0; n < matrix->rows(); ++n) {
        const double factor = *d++ * (gain ? gain.data<float>()[n] : 1);
        for (double& sum : sums) sum += factor * *w++;
      }
    }
    for (std::int64_t k = 0; k < dx.cols(); ++k)
      host_math::store(dx.data<float>(row)[k], sums[k], into);
  }
}

}  // namespace kbit
