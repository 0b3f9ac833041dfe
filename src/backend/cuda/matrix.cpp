// Quantizes weights, and packs them into the layout of kernels/weights.h.
#include "backend/cuda/matrix.h"

#include <algorithm>
#include <cmath>

#include "backend/cuda/cuda_backend.h"

namespace kbit::cuda {
namespace {

bool is_four_bit(const QuantScheme& scheme) {
  return scheme.codes == Codes::nf4 || scheme.codes == Codes::fp4;
}

Layout layout_for(const MatrixFormat& format) {
  if (format.scheme.codes == Codes::llm_int8) return Layout::int8;
  // Blocks that end inside a half of a tile would need a scale for every weight.
  if (!is_four_bit(format.scheme) || format.scheme.group_size < kHalfTileCols) return Layout::dense;
  const bool is_split = format.scheme.group_size < kTileCols;
  return is_split ? Layout::split_codes : Layout::codes;
}

std::int64_t padded_rows(const MatrixFormat& format) {
  return round_up(format.rows, 2 * kPanelRows);
}

std::int64_t padded_weights(const MatrixFormat& format) {
  return padded_rows(format) * round_up(format.cols, kTileCols);
}

std::int64_t data_bytes(const MatrixFormat& format) {
  const Layout layout = layout_for(format);
  if (layout == Layout::dense) return padded_weights(format) * float_bytes(format.dense_type());
  return padded_weights(format) / (layout == Layout::int8 ? 1 : 2);
}

std::int64_t scale_count(const MatrixFormat& format) {
  const Layout layout = layout_for(format);
  if (layout == Layout::dense) return 0;
  if (layout == Layout::int8) return padded_rows(format);
  return padded_weights(format) / (layout == Layout::codes ? kTileCols : kHalfTileCols);
}

std::int64_t matrix_bytes(const MatrixFormat& format) {
  return data_bytes(format) + scale_count(format) * float_bytes(DType::float32);
}

std::shared_ptr<GpuMatrix> empty_matrix(CudaBackend& gpu, const MatrixFormat& format) {
  auto matrix = std::make_shared<GpuMatrix>(format);
  matrix->memory = gpu.allocate(DType::uint8, 1, matrix_bytes(format));
  auto* data = matrix->memory.data<std::byte>();
  const bool is_int8 = format.scheme.codes == Codes::llm_int8;
  matrix->packed = {.data = data,
                    .scales = reinterpret_cast<float*>(data + data_bytes(format)),
                    .rows = narrow(format.rows),
                    .tiles = narrow(divide_up(format.cols, kTileCols)),
                    .layout = layout_for(format),
                    .dtype = format.dense_type(),
                    .rounding = is_int8 ? DType::float32 : operand_type(format.compute),
                    .is_llm_int8 = format.is_llm_int8(),
                    .outlier_threshold = format.outlier_threshold};
  return matrix;
}

void fill_tiles(CudaBackend& gpu, GpuMatrix& matrix, std::span<const std::byte> codes,
                std::span<const float> scales, int block_size, int block_offset) {
  const MatrixFormat& format = matrix.format();
  const Tensor sent_codes = gpu.send(codes.data(), codes.size());
  const Tensor sent_scales = gpu.send(scales.data(), scales.size_bytes());
  gpu.stream().launch(PackTiles{sent_codes.data<std::byte>(), sent_scales.data<float>(),
                                narrow(format.cols), block_size, block_offset, matrix.packed},
                      threads_for(padded_weights(format) / kVecSize));
  for (const float scale : scales) matrix.largest = std::max(matrix.largest, std::fabs(scale));
  // Matmuls read weights without waiting for earlier kernels.
  gpu.wait();
}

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

std::uint64_t CudaBackend::packed_bytes(const MatrixFormat& format) const {
  return memory_.lasting_bytes(matrix_bytes(format));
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

std::shared_ptr<const Matrix> CudaBackend::pack(const MatrixFormat& format, WeightSource& source) {
  const std::shared_ptr<GpuMatrix> matrix = empty_matrix(*this, format);
  clear(matrix->memory);
  source.for_each_band(1, [&](std::int64_t row, HostMatrix band) {
    const Tensor weights = send(band);
    combine({rows_of(weights), matrix->packed.as_rows().from(row, 0), narrow(band.rows),
             narrow(band.cols)});
  });
  wait();
  return matrix;
}

std::shared_ptr<const Matrix> CudaBackend::pack(const MatrixFormat& format,
                                                const quant::FourBitMatrix& source,
                                                std::int64_t first_row) {
  const std::int64_t first = first_row * format.cols;
  const std::int64_t count = format.rows * format.cols;
  if (layout_for(format) == Layout::dense) {
    std::vector<float> values(count);
    quant::dequantize(source, first, values);
    MemorySource dequantized({reinterpret_cast<const std::byte*>(values.data()), DType::float32,
                              format.rows, format.cols});
    return pack(format, dequantized);
  }
  const std::shared_ptr<GpuMatrix> matrix = empty_matrix(*this, format);
  matrix->packed.book = books_.data<float>(source.storage == Storage::nf4 ? 0 : 1);
  const std::int64_t offset = first % source.block_size;
  fill_tiles(*this, *matrix, std::as_bytes(std::span(source.codes)).subspan(first / 2, count / 2),
             std::span(source.scales)
                 .subspan(first / source.block_size, divide_up(offset + count, source.block_size)),
             source.block_size, narrow(offset));
  return matrix;
}

std::shared_ptr<const Matrix> CudaBackend::pack(const MatrixFormat& format,
                                                const quant::Int8Matrix& source,
                                                std::int64_t first_row) {
  const std::shared_ptr<GpuMatrix> matrix = empty_matrix(*this, format);
  fill_tiles(*this, *matrix,
             std::as_bytes(std::span(source.codes))
                 .subspan(first_row * format.cols, format.rows * format.cols),
             std::span(source.scales).subspan(first_row, format.rows), 0, 0);
  return matrix;
}

Tensor CudaBackend::squared_row_norms(const Matrix& matrix) {
  Tensor squares = allocate(DType::float32, 1, matrix.rows());
  stream_->launch(SquaredRowNorms{on_gpu(matrix).packed, squares.data<float>()},
                  warps_for(matrix.rows()));
  return squares;
}

}  // namespace kbit::cuda
