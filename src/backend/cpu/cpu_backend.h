#pragma once

#include <algorithm>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "backend/cpu/kernels.h"
#include "backend/host_backend.h"
#include "base/arithmetic.h"
#include "base/pages.h"
#include "base/thread_pool.h"

namespace kbit::cpu {

/// The kernels, threads and profile that all operations of the back end use.
struct Machine {
  Machine(const Kernels& isa_kernels, int threads) : kernels(isa_kernels), pool(threads) {}

  /// Calls `body(item, thread)` for `count` items that each touch about `size` values. The items
  /// are divided among the threads only if that pays for waking them.
  template <class Body>
  void for_each(std::int64_t count, std::int64_t size, const Body& body) {
    constexpr std::int64_t kTaskSize = 8192;
    const std::int64_t batch = divide_up(kTaskSize, std::max<std::int64_t>(size, 1));
    pool.run(divide_up(count, batch), [&](std::int64_t task, int thread) {
      for (std::int64_t i = task * batch; i < std::min(count, (task + 1) * batch); ++i) {
        body(i, thread);
      }
    });
  }

  Profile::Zone zone(std::string_view name) const { return {profile, name}; }

  const Kernels kernels;
  ThreadPool pool;
  Profile* profile = nullptr;
};

struct CpuMatrix final : Matrix {
  using Matrix::Matrix;

  PackedMatrix packed{};
  InputForm input{};
  std::vector<float> row_scales;
  /// What `input.column_order` points into.
  std::shared_ptr<const std::vector<std::int32_t>> column_order;
  /// For Layout::bit_planes: bounds on the error of each row's coarse weights, as an L2 norm and in
  /// any one column.
  std::vector<float> error_norms;
  std::vector<float> max_errors;
  std::shared_ptr<Pages> memory;
};

/// Prefetches memory that the hardware prefetcher would miss, such as a tile's rows in a wide
/// result.
inline void prefetch(const void* memory, size_t bytes) {
  for (size_t i = 0; i < bytes; i += kLine) {
    __builtin_prefetch(static_cast<const std::byte*>(memory) + i, 0, 2);
    // GCC deletes a call to a function that does nothing but prefetch.
    asm volatile("");
  }
}

/// Whether a result would be evicted from the CPU's caches anyway before it is read.
inline bool outgrows_caches(const Tensor& result) {
  return result.rows() * result.cols() * size_of(result.dtype()) >= 20'000'000;
}

/// The tokens per GEMM task: an even split into whole tiles, small enough to stay in the L2 cache.
inline std::int64_t task_tokens(std::int64_t tokens, const Kernels& kernels) {
  constexpr std::int64_t kMax = 192;
  return round_up(divide_up(tokens, divide_up(tokens, kMax)), kernels.tile_tokens);
}

inline const CpuMatrix& on_cpu(const Matrix& matrix) {
  return static_cast<const CpuMatrix&>(matrix);
}

/// A row stride of an odd number of cache lines, so that rows fall into different cache sets.
constexpr std::int64_t padded_stride(std::int64_t floats) {
  return round_up(floats, 32) + 16;
}

inline RowNorm row_norm(const Norm& norm) {
  return {norm.weight.data<float>(), norm.bias.data<float>(), norm.epsilon, norm.weight.cols()};
}

/// The number of a sequence's leading queries that attention may skip, as a multiple of `unit`.
inline int skipped_queries(const BatchLayout& layout, const SequenceRows& sequence, int unit) {
  if (!layout.unused_queries) return 0;
  return *layout.unused_queries.data<std::int32_t>(sequence.first_row) / unit * unit;
}

/// Tuned kernels on a thread pool. Its operations are defined in the files beside this one.
class CpuBackend final : public HostBackend {
 public:
  CpuBackend(std::string_view isa, int threads);
  CpuBackend(std::string_view isa, const Kernels& kernels, int threads,
             size_t chunk_bytes = Arena::kHostChunkBytes);

  DeviceInfo info() const override;
  /// This is for host code that calls the kernels directly.
  Machine& machine() { return machine_; }
  double measure_bandwidth() override;
  double measure_dot_rate() override;
  void set_profile(Profile* profile) override { machine_.profile = profile; }
  void release_unused_memory() override;
  void clear(const Tensor& target) override;

  double sum_of_squares(std::span<const Tensor> tensors) override;
  void optimize(const Tensor& parameter, const Tensor& gradient, std::int64_t first_block,
                const Tensor& state, const OptimizerStep& step) override;

  void quantize(WeightSource& source, quant::FourBitMatrix& matrix) override;
  void quantize(WeightSource& source, quant::Int8Matrix& matrix) override;
  std::shared_ptr<const Matrix> pack(const MatrixFormat& format,
                                     const quant::QuantizedSource& source) override;
  bool supports(const MatrixFormat& format) const override;
  bool requantizes(const MatrixFormat& format) const override;
  std::shared_ptr<const Matrix> pack(const MatrixFormat& format, WeightSource& source) override;
  std::shared_ptr<const Matrix> pack(const MatrixFormat& format, const quant::Int8Matrix& source,
                                     std::int64_t first_row) override;
  std::uint64_t packed_bytes(const MatrixFormat& format) const override;
  std::unique_ptr<KvCache> make_kv_cache(const AttentionShape& shape, DType dtype,
                                         int blocks) override;
  std::uint64_t kv_block_bytes(const AttentionShape& shape, DType dtype) const override;

  Tensor gather_rows(const Tensor& table, const Tensor& indices) override;
  void scatter_add_rows(const Tensor& dy, const Tensor& indices, const Tensor& table) override;
  Tensor scale_add(const Tensor& x, float factor, const Tensor& other) override;
  Tensor normalize(const Tensor& x, const Norm& norm) override;
  Tensor linear(const Tensor& x, std::span<const Weights> group,
                const LinearOptions& options) override;
  void qk_norm(const Tensor& qkv, const AttentionShape& shape, const Norm& queries,
               const Norm& keys) override;
  void apply_rope(const Tensor& qkv, const AttentionShape& shape, const Tensor& table,
                  RopeStyle style, RopeDirection direction) override;
  void store_kv(const Tensor& x, KvCache& cache, const BatchLayout& layout) override;
  Tensor attend(const Tensor& x, const KvCache& cache, const BatchLayout& layout,
                const AttentionParams& params) override;
  Routing moe_route(const Tensor& logits, const RouterParams& params,
                    const RouterTensors& tensors) override;
  Tensor grouped_linear(const Tensor& x, const Tensor& choices,
                        std::span<const std::vector<Weights>> groups,
                        const LinearOptions& options) override;
  Tensor clamped_swiglu(const Tensor& y, const ClampedSwiglu& params) override;
  Tensor clamped_swiglu_backward(const Tensor& y, const ClampedSwiglu& params,
                                 const Tensor& dy) override;
  Tensor moe_combine(const Tensor& y, const Tensor& weights, const Tensor& residual) override;

  bool fuses_lora(std::span<const Weights> group, std::int64_t rank, bool is_packed) const override;
  Tensor lora_linear(const Tensor& x, std::span<const Weights> group,
                     std::span<const LoraFactors> terms, const LinearOptions& options,
                     LinearBackward* backward) override;
  PackedLora pack_lora(const Tensor& a, const Tensor& b, float scale) override;
  Tensor multi_lora_linear(const Tensor& x, std::span<const Weights> group,
                           std::span<const LoraSegment> updates,
                           const LinearOptions& options) override;
  void copy(const View& from, const View& to, Into into) override;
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
  Tensor training_attention(const Tensor& qkv, KvCache& cache, const BatchLayout& layout,
                            const AttentionParams& params) override;
  Tensor attention_backward(const Tensor& qkv, const AttentionShape& shape,
                            const BatchLayout& layout, const AttentionParams& params,
                            const Tensor& dy) override;

  Tensor gate(const Tensor& x, const Tensor& gates, Activation activation) override;
  std::pair<Tensor, Tensor> gate_backward(const Tensor& x, const Tensor& gates,
                                          Activation activation, const Tensor& dy) override;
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
  Tensor select_tokens(const Tensor& hidden, const LmHead& head,
                       std::span<const SampleRequest> requests) override;
  std::uint64_t pruned_bytes(const LmHead& head, std::int64_t requests) const override;
  void cross_entropy(const Tensor& logits, const Tensor& targets, const Tensor& losses,
                     float weight) override;
  void divergence(const Tensor& logits, const Tensor& teacher_logits,
                  const DivergenceParams& params, const Tensor& losses, float weight) override;
  bool fuses_loss(const LmHead& head) const override;
  void head_loss(const Tensor& hidden, const LmHead& head, const Tensor& targets,
                 const Tensor& losses, float weight, const Tensor& d_hidden) override;

 private:
  void for_rows(std::int64_t rows, std::int64_t cols,
                const std::function<void(std::int64_t row)>& body) override;
  void for_each_expert(std::span<const ExpertRun> runs, const ExpertTask& task) override;
  std::shared_ptr<CpuMatrix> new_matrix(const MatrixFormat& format);
  void fault_in_arena();

  std::string isa_;
  Machine machine_;
  /// For `for_each_expert`: a single-threaded back end, with its own pool of memory, for each
  /// thread.
  std::vector<std::unique_ptr<CpuBackend>> workers_;
  // Matrices lie one after the other on huge pages, in the order that a forward pass reads them.
  std::shared_ptr<Pages> arena_;
  size_t arena_used_ = 0;
  size_t arena_resident_ = 0;
  /// The column order of the last permuted matrix that was packed.
  std::shared_ptr<const std::vector<std::int32_t>> last_order_;
};

/// Room for `count` objects of a trivial type, from the back end's reusable memory.
template <class T>
class Scratch {
 public:
  Scratch() = default;
  Scratch(Backend& backend, std::int64_t count)
      : tensor_(backend.temporary(DType::uint8, count, sizeof(T))) {}

  T* at(std::int64_t index = 0) const { return tensor_.data<T>() + index; }
  T& operator[](std::int64_t index) const { return *at(index); }

 private:
  Tensor tensor_;
};

}  // namespace kbit::cpu
