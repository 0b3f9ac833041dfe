// Chooses the arithmetic of a matrix, and quantizes weights as bitsandbytes does.
#include "backend/cuda/matrix.h"

#include "backend/cuda/cuda_backend.h"
#include "backend/cuda/pack.h"

namespace kbit::cuda {
namespace {

constexpr Arithmetic kScaledFloat16{.type = DType::float16, .is_scaled = true};

}  // namespace

Arithmetic forward_arithmetic(const MatrixFormat& format, const Properties& device) {
  const bool is_exact = format.compute == Compute::float32;
  if (format.is_llm_int8()) {
    Arithmetic arithmetic = is_exact ? Arithmetic() : kScaledFloat16;
    arithmetic.is_llm_int8 = true;
    arithmetic.outlier_threshold = format.outlier_threshold;
    return arithmetic;
  }
  if (is_exact || format.scheme.codes == Codes::llm_int8) return {};
  if (format.compute == Compute::float16) return {.type = DType::float16};
  if (layout_for(format) == Layout::dense && format.dense_type() != DType::bfloat16)
    return format.dense_type() == DType::float16 ? kScaledFloat16 : Arithmetic();
  if (device.has_bfloat16()) return {.type = DType::bfloat16};
  if (format.compute == Compute::bfloat16) return {.rounding = DType::bfloat16};
  return layout_for(format) == Layout::dense ? Arithmetic() : kScaledFloat16;
}

Arithmetic backward_arithmetic(const MatrixFormat& format, const Properties& device) {
  if (forward_arithmetic(format, device).type == DType::float32) return {};
  const bool is_float16 =
      layout_for(format) == Layout::dense && format.dense_type() == DType::float16;
  return device.has_bfloat16() && !is_float16 ? Arithmetic{.type = DType::bfloat16}
                                              : kScaledFloat16;
}

void CudaBackend::quantize(WeightSource& source, quant::FourBitMatrix& matrix) {
  matrix.reshape(source.rows(), source.cols());
  const int block_size = matrix.block_size;
  const Tensor codes = temporary(DType::uint8, 1, round_up(std::ssize(matrix.codes), 4));
  const Tensor scales = temporary(DType::float32, 1, std::ssize(matrix.scales));
  source.for_each_band(source.rows_per_whole_blocks(block_size), [&](auto row, HostMatrix band) {
    const Tensor weights = send(band);
    const std::int64_t first = row * band.cols;
    const FindBlockScales blocks{rows_of(weights), narrow(band.rows * band.cols), block_size,
                                 scales.data<float>() + first / block_size};
    stream_->launch(blocks, warps_for(divide_up(blocks.count, block_size)));
    stream_->launch(QuantizeBlocks{blocks, quant::code_book(matrix.storage),
                                   codes.data<std::uint32_t>() + first / kVecSize},
                    vec8s_for(1, blocks.count));
  });
  read(codes.columns(0, std::ssize(matrix.codes)), matrix.codes.data());
  read(scales, matrix.scales.data());
}

void CudaBackend::quantize(WeightSource& source, quant::Int8Matrix& matrix) {
  matrix.reshape(source.rows(), source.cols());
  const Tensor codes = temporary(DType::int8, matrix.rows, matrix.cols);
  const Tensor scales = temporary(DType::float32, matrix.rows, 1);
  source.for_each_band(1, [&](std::int64_t row, HostMatrix band) {
    const Tensor weights = send(band);
    stream_->launch(QuantizeRows{rows_of(weights), narrow(band.cols), codes.data<std::int8_t>(row),
                                 scales.data<float>(row)},
                    {band.rows});
  });
  read(codes, matrix.codes.data());
  read(scales, matrix.scales.data());
}

Tensor CudaBackend::squared_row_norms(const Matrix& matrix) {
  Tensor squares = allocate(DType::float32, 1, matrix.rows());
  stream_->launch(SquaredRowNorms{on_gpu(matrix).packed, squares.data<float>()},
                  warps_for(matrix.rows()));
  return squares;
}

}  // namespace kbit::cuda
