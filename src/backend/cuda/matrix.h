// A weight matrix on a GPU, and the arithmetic that it is multiplied in.
#pragma once

#include <vector>

#include "backend/cuda/device.h"
#include "backend/cuda/kernels/gemv.h"
#include "backend/matrix.h"
#include "backend/tensor.h"
#include "base/error.h"

namespace kbit::cuda {

/// What both operands of a matmul are converted to.
struct Arithmetic {
  DType type = DType::float32;
  /// Where float32 emulates a narrower type, the type that the operands are rounded to.
  DType rounding = DType::float32;
  /// Whether the operands are scaled to fit float16.
  bool is_scaled = false;
  bool is_llm_int8 = false;
  float outlier_threshold = 0;

  bool operator==(const Arithmetic&) const = default;
};

Arithmetic forward_arithmetic(const MatrixFormat& format, const Properties& device);
Arithmetic backward_arithmetic(const MatrixFormat& format, const Properties& device);

struct GpuMatrix final : Matrix {
  using Matrix::Matrix;

  PackedMatrix packed{};
  /// The weights, and then their scales.
  Tensor memory;
  /// The column order, which the members of a group may share.
  Tensor order;
  /// A bound on the magnitude of a quantized matrix's weights.
  float largest = 0;

  /// The first matrix of a layer's first expert caches the descriptors of all experts, on the host
  /// and on the device.
  mutable std::vector<Part> expert_parts;
  mutable Tensor expert_table;
};

inline const GpuMatrix& on_gpu(const Matrix& matrix) {
  KBIT_CHECK(!matrix.format().is_offloaded);
  return static_cast<const GpuMatrix&>(matrix);
}

}  // namespace kbit::cuda
