// Quantizing weight matrices, and packing them into the layout that a back end's kernels read.
#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "backend/matrix.h"
#include "backend/ops/tensor.h"
#include "quant/four_bit.h"
#include "quant/int8.h"

namespace kbit {

class WeightOps : public virtual TensorOps {
 public:
  /// Fills `matrix`, whose storage and block size are set, with bitsandbytes' codes and scales.
  virtual void quantize(WeightSource& source, quant::FourBitMatrix& matrix);
  virtual void quantize(WeightSource& source, quant::Int8Matrix& matrix);

  virtual std::shared_ptr<const Matrix> pack(const MatrixFormat& format, WeightSource& source) = 0;
  /// Packs a matrix in any scheme. This fallback, for those without a kernel, dequantizes it.
  virtual std::shared_ptr<const Matrix> pack(const MatrixFormat& format,
                                             const quant::QuantizedSource& source);
  /// Whether a quantized matrix stays quantized in memory, because there is a kernel for it.
  virtual bool supports(const MatrixFormat& /*format*/) const { return false; }
  /// Whether it stays quantized only by being rounded again, to int8.
  virtual bool requantizes(const MatrixFormat& /*format*/) const { return false; }
  /// Packs `format.rows` rows of an LLM.int8 matrix, from `first_row` on.
  virtual std::shared_ptr<const Matrix> pack(const MatrixFormat& format,
                                             const quant::Int8Matrix& source,
                                             std::int64_t first_row) = 0;
  virtual std::uint64_t packed_bytes(const MatrixFormat& format) const = 0;
  /// The workspace of a matmul with such a matrix, apart from what grows with the tokens.
  virtual std::uint64_t scratch_bytes(const MatrixFormat& /*format*/) const { return 0; }
  /// The host memory of a matrix with MatrixFormat::is_offloaded, whose `packed_bytes` are 0.
  virtual std::uint64_t offloaded_bytes(const MatrixFormat& /*format*/) const { return 0; }
  /// The device's workspace for a matmul with a group of such matrices, or with so many experts
  /// that each have such a group.
  virtual std::uint64_t streaming_bytes(std::span<const MatrixFormat> /*group*/,
                                        int /*experts*/) const {
    return 0;
  }

  /// [1, rows]: the squared L2 norm of each row, for DoRA.
  virtual Tensor squared_row_norms(const Matrix& matrix) = 0;
};

}  // namespace kbit
