#pragma once

#include <memory>
#include <span>
#include <vector>

#include "backend/cpu/cpu_backend.h"
#include "base/error.h"

namespace kbit::cuda {

/// Host memory that the CPU back end has packed matrices into, one after the other.
struct WeightPages {
  std::shared_ptr<Pages> pages;
  /// The matrices end here. The rest of the pages is not resident.
  size_t used_bytes = 0;
  /// The pages are pinned when they are first streamed, so a run with only small batches never
  /// pays for that. `pin` unpins them as it is destroyed.
  size_t pinned_bytes = 0;
  std::shared_ptr<void> pin;
};

/// A matrix with MatrixFormat::is_offloaded. Its one copy is in host memory, in the CPU's layout.
struct OffloadedMatrix final : Matrix {
  using Matrix::Matrix;

  std::shared_ptr<const cpu::CpuMatrix> host;
  /// The size of its blocks, and of the steps that follow them.
  size_t bytes = 0;
  std::shared_ptr<WeightPages> memory;

  /// The host's copy of the bias, which is made when the CPU first needs it.
  mutable Tensor host_bias;
  /// The first matrix of a layer's first expert caches all experts' groups, as the CPU takes them.
  mutable std::vector<std::vector<Weights>> host_experts;
};

inline const OffloadedMatrix& as_offloaded(const Matrix& matrix) {
  KBIT_CHECK(matrix.format().is_offloaded);
  return static_cast<const OffloadedMatrix&>(matrix);
}

/// A group's matrices are all in the same place.
inline bool is_offloaded(std::span<const Weights> group) {
  return group[0].matrix->format().is_offloaded;
}

}  // namespace kbit::cuda
