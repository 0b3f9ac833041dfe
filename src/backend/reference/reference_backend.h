#pragma once

#include "backend/host_backend.h"

namespace kbit {

/// Plain loops in double precision: slow, obviously right, and the oracle for every other back end.
/// It takes no shortcut for `Compute::fast`, and its cache is always float32.
class ReferenceBackend final : public HostBackend {
 public:
  DeviceInfo info() const override { return {.device = "reference"}; }
  double measure_bandwidth() override;

  double sum_of_squares(const Tensor& x) override;
  void optimize(const Tensor& parameter, const Tensor& gradient, std::int64_t first_block,
                const Tensor& state, const OptimizerStep& step) override;

  void quantize(WeightSource& source, quant::FourBitMatrix& matrix) override;
  void quantize(WeightSource& source, quant::Int8Matrix& matrix) override;
  std::shared_ptr<const Matrix> pack(const MatrixFormat& format, WeightSource& source) override;
  std::shared_ptr<const Matrix> pack(const MatrixFormat& format, const quant::FourBitMatrix& source,
                                     std::int64_t first_row) override;
  std::shared_ptr<const Matrix> pack(const MatrixFormat& format, const quant::Int8Matrix& source,
                                     std::int64_t first_row) override;
  std::uint64_t packed_bytes(const MatrixFormat& format) const override;
  std::unique_ptr<KvCache> make_kv_cache(const AttentionShape& shape, Compute compute,
                                         int blocks) override;
  std::uint64_t kv_block_bytes(const AttentionShape& shape, Compute compute) const override;
  std::unique_ptr<KvCache> make_int8_kv_cache(const AttentionShape& shape, int blocks) override;
  std::uint64_t int8_kv_block_bytes(const AttentionShape& shape) const override;

  Tensor scale_add(const Tensor& x, float factor, const Tensor& other) override;
  Tensor normalize(const Tensor& x, const Norm& norm) override;
  Tensor linear(const Tensor& x, std::span<const Weights> group,
                const LinearOptions& options) override;
  void qk_norm(const Tensor& qkv, const AttentionShape& shape, const Norm& queries,
               const Norm& keys) override;
  void apply_rope(const Tensor& qkv, const AttentionShape& shape, const Tensor& table,
                  RopeStyle style, RopeDirection direction) override;
  Tensor attention(const Tensor& qkv, KvCache& cache, const BatchLayout& layout,
                   const AttentionParams& params) override;
  Routing moe_route(const Tensor& logits, int top_k, bool renormalize) override;
  Tensor grouped_linear(const Tensor& x, const Tensor& choices,
                        std::span<const std::vector<Weights>> groups,
                        const LinearOptions& options) override;
  Tensor moe_combine(const Tensor& y, const Tensor& weights, const Tensor& residual) override;

  void matmul(const View& a, const View& b, float factor, const View& c, Into into) override;
  Tensor activate(const Tensor& y, const LinearOptions& options) override;
  Tensor squared_row_norms(const Matrix& matrix) override;
  Tensor compress(const Tensor& x, DType dtype) override;
  Tensor expand(const Tensor& compressed) override;
  Tensor normalize_backward(const Tensor& x, const Norm& norm, const Tensor& dy) override;
  void linear_backward(const Tensor& dy, std::span<const Weights> group, const Tensor& dx,
                       Into into) override;
  Tensor activate_backward(const Tensor& y, const LinearOptions& options,
                           const Tensor& dy) override;
  void qk_norm_backward(const Tensor& qkv, const AttentionShape& shape, const Norm& queries,
                        const Norm& keys, const Tensor& dy) override;
  Tensor attention_backward(const Tensor& qkv, const AttentionShape& shape,
                            const BatchLayout& layout, const AttentionParams& params,
                            const Tensor& dy) override;

  Tensor sample(const Tensor& logits, std::span<const SampleRequest> requests) override;
  void cross_entropy(const Tensor& logits, const Tensor& targets, const Tensor& losses,
                     float weight) override;
};

}  // namespace kbit
