// Weight matrices: their sources on the host, their formats, and their packed form in a back end.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <vector>

#include "base/dtype.h"
#include "quant/quantized_source.h"

namespace kbit {

/// The compute type: the arithmetic of matmuls, and with it the precision of the KV cache.
enum class Compute {
  /// The fastest that the back end has within the accuracy gate.
  fast,
  /// Exact weights, float32 sums and a float32 KV cache.
  float32,
  /// Weights and activations rounded to that type, float32 sums and a float16 KV cache.
  bfloat16,
  float16,
};

/// The type that the operands of a floating-point matmul are rounded to.
constexpr DType operand_type(Compute compute) {
  if (compute == Compute::bfloat16) return DType::bfloat16;
  return compute == Compute::float16 ? DType::float16 : DType::float32;
}

constexpr DType cache_type(Compute compute) {
  return compute == Compute::float32 ? DType::float32 : DType::float16;
}

/// Row-major floating-point values in host memory, not necessarily aligned.
struct HostMatrix {
  const std::byte* data;
  DType dtype;
  std::int64_t rows;
  std::int64_t cols;

  const std::byte* row(std::int64_t index) const { return data + index * cols * size_of(dtype); }
};

/// A matrix that is read in bands of rows, so that it never has to be in memory whole.
class WeightSource {
 public:
  WeightSource(DType dtype, std::int64_t rows, std::int64_t cols)
      : dtype_(dtype), rows_(rows), cols_(cols) {}
  virtual ~WeightSource() = default;

  DType dtype() const { return dtype_; }
  std::int64_t rows() const { return rows_; }
  std::int64_t cols() const { return cols_; }

  /// The band stays valid until the next one is read.
  virtual HostMatrix read(std::int64_t first_row, std::int64_t count) = 0;

  /// Calls `visit(first_row, band)` in order. All bands but the last have a multiple of `unit`
  /// rows.
  template <class Visitor>
  void for_each_band(std::int64_t unit, const Visitor& visit) {
    const std::int64_t step = std::max<std::int64_t>(1, kBandWeights / cols_ / unit) * unit;
    for (std::int64_t first = 0; first < rows_; first += step) {
      visit(first, read(first, std::min(step, rows_ - first)));
    }
  }

  /// The fewest rows that hold a whole number of blocks.
  std::int64_t rows_per_whole_blocks(int block_size) const {
    return block_size / std::gcd(cols_, block_size);
  }

  static constexpr std::int64_t kBandWeights = 1 << 22;

 private:
  DType dtype_;
  std::int64_t rows_;
  std::int64_t cols_;
};

/// A source over a matrix that is in memory already.
class MemorySource final : public WeightSource {
 public:
  explicit MemorySource(const HostMatrix& matrix)
      : WeightSource(matrix.dtype, matrix.rows, matrix.cols), matrix_(matrix) {}

  HostMatrix read(std::int64_t first_row, std::int64_t count) override {
    return {matrix_.row(first_row), dtype(), count, cols()};
  }

 private:
  HostMatrix matrix_;
};

/// The weights of a quantized matrix, as float32.
class DequantizedSource final : public WeightSource {
 public:
  /// `source` must outlive it.
  explicit DequantizedSource(const quant::QuantizedSource& source)
      : WeightSource(DType::float32, source.rows(), source.cols()), source_(source) {}

  HostMatrix read(std::int64_t first_row, std::int64_t count) override {
    band_.resize(count * cols());
    source_.page_in({first_row, count});
    source_.dequantize({first_row, count}, band_.data());
    source_.page_out({first_row, count});
    return {reinterpret_cast<const std::byte*>(band_.data()), dtype(), count, cols()};
  }

 private:
  const quant::QuantizedSource& source_;
  std::vector<float> band_;
};

/// What a back end needs to know to choose a matrix's layout.
struct MatrixFormat {
  /// The rows are outputs, and the columns are inputs.
  std::int64_t rows = 0;
  std::int64_t cols = 0;
  /// The type of an unquantized matrix.
  DType dtype = DType::float32;
  QuantScheme scheme;
  /// For LLM.int8, which has its own arithmetic whatever `compute` says: see quant::quantize_row.
  float outlier_threshold = 6;
  Compute compute = Compute::float32;
  /// Lets fast arithmetic quantize an unquantized matrix to 8 bits. This is for the head of a
  /// quantized model, which would otherwise be up to half of the bytes that each token reads.
  bool may_quantize = false;
  /// Multiplies by an int8 matrix's dequantized weights, as bitsandbytes does in training.
  bool dequantized = false;
  /// Keeps a CPU's fast arithmetic from rounding the inputs of an unquantized matrix to bfloat16.
  /// This is for MoE routers and other tiny gates.
  bool is_sensitive = false;
  /// Has a GPU keep the matrix in host memory: see cuda/offload/offload_backend.h.
  bool is_offloaded = false;

  bool is_quantized() const { return scheme.codes != Codes::none; }
  bool is_llm_int8() const { return scheme.codes == Codes::llm_int8 && !dequantized; }
  /// The type of its weights, where they are kept in floating point.
  DType dense_type() const {
    const DType operands = operand_type(compute);
    return operands == DType::float32 && !is_quantized() ? dtype : operands;
  }
};

/// A weight matrix in the layout of the back end that made it.
class Matrix {
 public:
  explicit Matrix(const MatrixFormat& format) : format_(format) {}
  virtual ~Matrix() = default;

  const MatrixFormat& format() const { return format_; }
  std::int64_t rows() const { return format_.rows; }
  std::int64_t cols() const { return format_.cols; }

 private:
  MatrixFormat format_;
};

}  // namespace kbit
