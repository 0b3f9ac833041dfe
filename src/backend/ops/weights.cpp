#include "backend/ops/weights.h"

#include <vector>

namespace kbit {

void WeightOps::quantize(WeightSource& source, quant::FourBitMatrix& matrix) {
  matrix.reshape(source.rows(), source.cols());
  const int block_size = matrix.block_size;
  source.for_each_band(source.rows_per_whole_blocks(block_size), [&](auto row, HostMatrix band) {
    std::vector<float> weights(band.rows * band.cols);
    convert(band.data, band.dtype, weights.data(), DType::float32, weights.size());
    quant::quantize_blocks(weights, quant::code_book(matrix.storage), block_size,
                           &matrix.codes[row * band.cols / 2],
                           &matrix.scales[row * band.cols / block_size]);
  });
}

void WeightOps::quantize(WeightSource& source, quant::Int8Matrix& matrix) {
  matrix.reshape(source.rows(), source.cols());
  std::vector<float> weights(matrix.cols);
  source.for_each_band(1, [&](std::int64_t first, HostMatrix band) {
    for (std::int64_t row = first; row < first + band.rows; ++row) {
      convert(band.row(row - first), band.dtype, weights.data(), DType::float32, weights.size());
      matrix.scales[row] = quant::quantize_row(weights, 0, &matrix.codes[row * matrix.cols]);
    }
  });
}

std::shared_ptr<const Matrix> WeightOps::pack(const MatrixFormat& format,
                                              const quant::QuantizedSource& source) {
  DequantizedSource weights(source);
  return pack(format, weights);
}

}  // namespace kbit
