#pragma once

#include "backend/host_backend.h"

namespace kbit {

/// The oracle for every other back end: plain loops in double precision, slow and easy to check. It
/// overrides only the operations that have no fallback. It takes no shortcut for `Compute::fast`,
/// and its KV cache always holds floats, which for int8 are rounded first.
class ReferenceBackend final : public HostBackend {
 public:
  DeviceInfo info() const override { return {.device = "reference"}; }
  double measure_bandwidth() override;

  using WeightOps::pack;
  std::shared_ptr<const Matrix> pack(const MatrixFormat& format, WeightSource& source) override;
  std::shared_ptr<const Matrix> pack(const MatrixFormat& format, const quant::Int8Matrix& source,
                                     std::int64_t first_row) override;
  std::uint64_t packed_bytes(const MatrixFormat& format) const override;
  Tensor squared_row_norms(const Matrix& matrix) override;
  Tensor linear(const Tensor& x, std::span<const Weights> group,
                const LinearOptions& options) override;
  void linear_backward(const Tensor& dy, std::span<const Weights> group, const Tensor& dx,
                       Into into) override;

  std::unique_ptr<KvCache> make_kv_cache(const AttentionShape& shape, DType dtype,
                                         int blocks) override;
  std::uint64_t kv_block_bytes(const AttentionShape& shape, DType dtype) const override;
  void store_kv(const Tensor& x, KvCache& cache, const BatchLayout& layout) override;
  Tensor attend(const Tensor& x, const KvCache& cache, const BatchLayout& layout,
                const AttentionParams& params) override;
};

}  // namespace kbit
