#pragma once

#include <array>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "backend/backend.h"
#include "backend/cuda/kernels/moe.h"
#include "backend/cuda/kernels/norm_rope.h"
#include "backend/cuda/kernels/optimizer.h"
#include "backend/cuda/memory.h"
#include "backend/cuda/pack.h"
#include "backend/cuda/stream.h"

namespace kbit::cuda {

/// The result is absent for an absent tensor.
inline Rows rows_of(const Tensor& tensor) {
  return {tensor.data<std::byte>(), tensor.cols(), tensor.dtype()};
}
/// As `rows_of`, but a tensor with one row is broadcast.
inline Rows repeated(const Tensor& tensor) {
  return {tensor.data<std::byte>(), tensor.rows() == 1 ? 0 : tensor.cols(), tensor.dtype()};
}
/// Kernels count rows and columns in an int.
constexpr int narrow(std::int64_t count) {
  return static_cast<int>(count);
}

RopeAngles angles_of(const Tensor& table, const AttentionShape& shape, RopeStyle style,
                     RopeDirection direction);

/// The back end for NVIDIA GPUs.
class CudaBackend : public Backend {
 public:
  /// `threads` is for the work that stays on the host.
  CudaBackend(int index, int threads, Pooling pooling = Pooling::on);
  CudaBackend(std::unique_ptr<cuda::Device> device, int index, int threads, Pooling pooling);

  Stream& stream() const { return *stream_; }
  Memory& memory() { return memory_; }
  const Properties& properties() const { return stream_->device().properties(); }

  DeviceInfo info() const override;
  Capabilities capabilities() const override { return {.needs_large_batches = true}; }
  double measure_bandwidth() override;
  void set_profile(Profile* profile) override { stream_->set_profile(profile); }
  void wait() override { stream_->wait(); }
  void release_unused_memory() override;
  void begin_step() override { stream_->defer(); }
  bool is_in_step() const override { return stream_->is_deferring(); }

  Choice<std::uint64_t> memory_budget(std::uint64_t max_memory) const override;
  std::uint64_t scratch_bytes(const MatrixFormat& format) const override;
  void note_plan(std::string_view figures) override { memory_.set_plan(figures); }
  Tensor temporary(DType dtype, std::int64_t rows, std::int64_t cols) override;
  Tensor allocate(DType dtype, std::int64_t rows, std::int64_t cols) override;
  Tensor host_temporary(DType dtype, std::int64_t rows, std::int64_t cols) override;
  Tensor allocate_paged(std::int64_t bytes) override;
  void write(const Tensor& target, const void* source) override;
  void read(const Tensor& source, void* target) override;
  void clear(const Tensor& target) override;

  double sum_of_squares(std::span<const Tensor> tensors) override;
  void optimize(const Tensor& parameter, const Tensor& gradient, std::int64_t first_block,
                const Tensor& state, const OptimizerStep& step) override;

  void quantize(WeightSource& source, quant::FourBitMatrix& matrix) override;
  void quantize(WeightSource& source, quant::Int8Matrix& matrix) override;
  std::shared_ptr<const Matrix> pack(const MatrixFormat& format, WeightSource& source) override;
  std::shared_ptr<const Matrix> pack(const MatrixFormat& format,
                                     const quant::QuantizedSource& source) override;
  bool supports(const MatrixFormat& format) const override;
  std::shared_ptr<const Matrix> pack(const MatrixFormat& format, const quant::Int8Matrix& source,
                                     std::int64_t first_row) override;
  std::uint64_t packed_bytes(const MatrixFormat& format) const override;
  std::unique_ptr<KvCache> make_kv_cache(const AttentionShape& shape, DType dtype,
                                         int blocks) override;
  std::uint64_t kv_block_bytes(const AttentionShape& shape, DType dtype) const override;

  Tensor gather_rows(const Tensor& table, const Tensor& indices) override;
  Tensor scale_add(const Tensor& x, float factor, const Tensor& other) override;
  Tensor normalize(const Tensor& x, const Norm& norm) override;
  Tensor linear(const Tensor& x, std::span<const Weights> group,
                const LinearOptions& options) override;

  void qk_norm(const Tensor& qkv, const AttentionShape& shape, const Norm& queries,
               const Norm& keys) override;
  Tensor rope_table(const BatchLayout& layout, const Rope& rope) override;
  void apply_rope(const Tensor& qkv, const AttentionShape& shape, const Tensor& table,
                  RopeStyle style, RopeDirection direction) override;
  void store_kv(const Tensor& x, KvCache& cache, const BatchLayout& layout) override;
  void rope_and_store_kv(const Tensor& qkv, const Tensor& table, RopeStyle style, KvCache& cache,
                         const BatchLayout& layout) override;
  Tensor attend(const Tensor& x, const KvCache& cache, const BatchLayout& layout,
                const AttentionParams& params) override;

  Routing moe_route(const Tensor& logits, const RouterParams& params,
                    const RouterTensors& tensors) override;
  Tensor grouped_linear(const Tensor& x, const Tensor& choices,
                        std::span<const std::vector<Weights>> groups,
                        const LinearOptions& options) override;
  void add_grouped_lora(const Tensor& x, const Tensor& choices,
                        std::span<const GroupedLora> updates, const Tensor& y) override;
  Tensor clamped_swiglu(const Tensor& y, const ClampedSwiglu& params) override;
  Tensor clamped_swiglu_backward(const Tensor& y, const ClampedSwiglu& params,
                                 const Tensor& dy) override;
  Tensor moe_combine(const Tensor& y, const Tensor& weights, const Tensor& residual) override;

  bool fuses_lora(std::span<const Weights> group, std::int64_t rank, bool is_packed) const override;
  Tensor lora_linear(const Tensor& x, std::span<const Weights> group,
                     std::span<const LoraFactors> terms, const LinearOptions& options,
                     LinearBackward* backward) override;
  Tensor multi_lora_linear(const Tensor& x, std::span<const Weights> group,
                           std::span<const LoraSegment> updates,
                           const LinearOptions& options) override;
  void copy(const View& from, const View& to, Into into) override;
  void matmul(const View& a, const View& b, float factor, const View& c, Into into) override;
  Tensor multiply(const Tensor& x, const Tensor& other) override;
  void scale_rows(const Tensor& x, const Tensor& factors) override;
  Tensor activate(const Tensor& y, const LinearOptions& options) override;
  Tensor dropout(const Tensor& x, float probability, std::uint64_t key) override;
  Tensor squared_row_norms(const Matrix& matrix) override;

  Tensor compress(const Tensor& x, DType dtype) override;
  void scatter_add_rows(const Tensor& dy, const Tensor& indices, const Tensor& table) override;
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
  Tensor moe_route_backward(const Tensor& logits, const RouterParams& params,
                            const Routing& routing, const Tensor& dy) override;
  std::pair<Tensor, Tensor> moe_combine_backward(const Tensor& y, const Tensor& weights,
                                                 const Tensor& dy) override;

  Tensor gate(const Tensor& x, const Tensor& gates, Activation activation) override;
  std::pair<Tensor, Tensor> gate_backward(const Tensor& x, const Tensor& gates,
                                          Activation activation, const Tensor& dy) override;
  Tensor gather_columns(const Tensor& x, const Tensor& columns) override;
  Tensor gather_columns_backward(const Tensor& dy, const Tensor& columns,
                                 std::int64_t cols) override;
  Tensor causal_conv(const Tensor& x, const ConvParams& params,
                     const RecurrentState& state) override;
  Tensor causal_conv_backward(const Tensor& x, const ConvParams& params, const Tensor& sequences,
                              const Tensor& dy) override;
  Tensor scan(const Tensor& qkv, const Tensor& gates, const ScanParams& params,
              const RecurrentState& state) override;
  std::pair<Tensor, Tensor> scan_backward(const Tensor& qkv, const Tensor& gates,
                                          const ScanParams& params, const Tensor& sequences,
                                          const Tensor& dy) override;

  Tensor sample(const Tensor& logits, std::span<const SampleRequest> requests) override;
  void cross_entropy(const Tensor& logits, const Tensor& targets, const Tensor& losses,
                     float weight) override;
  void divergence(const Tensor& logits, const Tensor& teacher_logits,
                  const DivergenceParams& params, const Tensor& losses, float weight) override;

  void combine(const Combine& job) const {
    stream_->launch(job, vec8s_for(job.rows, job.cols + job.padding));
  }
  /// A temporary copy of host memory.
  Tensor send(const void* source, size_t bytes);

 private:
  Tensor send(const HostMatrix& band);
  MomentMap moment_map_on_device(UpdateRule rule, int moment);

  int index_;
  int threads_;
  std::shared_ptr<Stream> stream_;
  Memory memory_;
  /// A row with the values of each of kTableCodes.
  Tensor books_;
  /// This exists from the first quantized matrix on, until unused memory is released.
  std::optional<BandPacker> packer_;
  std::map<const quant::DynamicMap*, std::array<Tensor, 2>> moment_maps_;
  /// Scratch space that is kept between calls, so that a decode step allocates nothing.
  std::vector<ExpertFactors> expert_factors_;
};

}  // namespace kbit::cuda
