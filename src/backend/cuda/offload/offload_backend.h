// A GPU with some of its matrices in host memory, for models that are larger than the card.
//
// Only the weights move. Activations, the KV cache, adapters and optimizer state stay on the GPU,
// so nothing above the back end sees a second device. A matmul with an offloaded matrix takes one
// of two paths:
//
//   few rows    the input goes to the host, the CPU's kernels multiply, and the result comes back
//   many rows   the matrix is streamed to the GPU, and multiplied there; so is any backward pass
//
// Every other call is CudaBackend's own.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "backend/cuda/cuda_backend.h"
#include "backend/cuda/offload/offloaded_matrix.h"
#include "backend/cuda/offload/weight_streamer.h"

namespace kbit::cuda {

class OffloadBackend final : public CudaBackend {
 public:
  /// From so many rows for each matrix on, an upload takes less time than a desktop CPU's matmul.
  static constexpr std::int64_t kMinStreamedRows = 32;

  using CudaBackend::CudaBackend;

  void set_profile(Profile* profile) override;
  void release_unused_memory() override;

  std::shared_ptr<const Matrix> pack(const MatrixFormat& format, WeightSource& source) override;
  std::shared_ptr<const Matrix> pack(const MatrixFormat& format,
                                     const quant::QuantizedSource& source) override;
  std::shared_ptr<const Matrix> pack(const MatrixFormat& format, const quant::Int8Matrix& source,
                                     std::int64_t first_row) override;
  bool supports(const MatrixFormat& format) const override;
  bool requantizes(const MatrixFormat& format) const override;
  std::uint64_t packed_bytes(const MatrixFormat& format) const override;
  std::uint64_t scratch_bytes(const MatrixFormat& format) const override;
  std::uint64_t offloaded_bytes(const MatrixFormat& format) const override;
  std::uint64_t streaming_bytes(std::span<const MatrixFormat> group, int experts) const override;
  Tensor squared_row_norms(const Matrix& matrix) override;

  Tensor linear(const Tensor& x, std::span<const Weights> group,
                const LinearOptions& options) override;
  void linear_backward(const Tensor& dy, std::span<const Weights> group, const Tensor& dx,
                       Into into) override;
  bool fuses_lora(std::span<const Weights> group, std::int64_t rank, bool is_packed) const override;
  Tensor multi_lora_linear(const Tensor& x, std::span<const Weights> group,
                           std::span<const LoraSegment> updates,
                           const LinearOptions& options) override;

  Tensor grouped_linear(const Tensor& x, const Tensor& choices,
                        std::span<const std::vector<Weights>> groups,
                        const LinearOptions& options) override;
  Tensor grouped_linear_backward(const Tensor& dy, const Tensor& choices,
                                 std::span<const std::vector<Weights>> groups,
                                 std::span<const GroupedLora> updates, const Tensor& x,
                                 std::int64_t input_rows) override;

 private:
  /// Some experts on the GPU, with the entries of `choices` that chose them.
  struct ExpertChunk {
    /// The number of each of `groups` among all experts.
    std::span<const int> experts;
    std::vector<std::vector<Weights>> groups;
    /// Each is [entries, 1]: the entry's number, its row of the input, and its index in `groups`.
    Tensor entries;
    Tensor input_rows;
    Tensor choices;
  };
  using CpuMatmul =
      std::function<Tensor(const Tensor& x, const Tensor& choices, const LinearOptions& options)>;

  /// The CPU back end starts its threads when it is first needed.
  cpu::CpuBackend& host() const;
  WeightStreamer& streamer();
  std::shared_ptr<const Matrix> offloaded(const MatrixFormat& format,
                                          const std::shared_ptr<const Matrix>& packed);

  /// Whether a forward pass streams `group`, if it multiplies so many rows.
  static bool streams(std::span<const Weights> group, std::int64_t rows);
  std::vector<Weights> for_cpu(std::span<const Weights> group);
  /// Runs `matmul` on copies of `x` and `choices`, which may be absent. The norm and the residual
  /// of `options` are applied on the GPU.
  Tensor multiply_on_cpu(const Tensor& x, const Tensor& choices, const LinearOptions& options,
                         const CpuMatmul& matmul);

  /// How many experts are streamed together, if each has so many weights.
  std::int64_t experts_in_chunk(std::int64_t weights) const;
  /// Streams the experts that `choices` names, a chunk at a time, for an input of `input_rows`.
  void for_each_chunk(const Tensor& choices, std::span<const std::vector<Weights>> groups,
                      std::int64_t input_rows,
                      const std::function<void(const ExpertChunk&)>& visit);

  mutable std::unique_ptr<Backend> host_;
  std::weak_ptr<WeightPages> last_pages_;
  std::optional<WeightStreamer> streamer_;
};

}  // namespace kbit::cuda
