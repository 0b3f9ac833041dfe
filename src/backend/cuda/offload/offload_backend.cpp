// Offloaded matrices: their memory, and their matmuls other than the experts'.
#include "backend/cuda/offload/offload_backend.h"

#include <algorithm>

#include "backend/devices.h"
#include "base/error.h"

namespace kbit::cuda {

cpu::CpuBackend& OffloadBackend::host() const {
  if (!host_) host_ = open_device("cpu", info().threads);
  return static_cast<cpu::CpuBackend&>(*host_);
}

WeightStreamer& OffloadBackend::streamer() {
  return streamer_ ? *streamer_ : streamer_.emplace(*this, host().machine().kernels.panel_rows);
}

void OffloadBackend::set_profile(Profile* profile) {
  CudaBackend::set_profile(profile);
  if (host_) host_->set_profile(profile);
}

void OffloadBackend::release_unused_memory() {
  if (streamer_) {
    // An interrupted pass may have left an upload running.
    for (int buffer = 0; buffer < CopyStream::kBuffers; ++buffer)
      stream().device().copy_stream().wait(buffer);
    streamer_.reset();
  }
  if (host_) host_->release_unused_memory();
  CudaBackend::release_unused_memory();
}

std::shared_ptr<const Matrix> OffloadBackend::offloaded(
    const MatrixFormat& format, const std::shared_ptr<const Matrix>& packed) {
  auto matrix = std::make_shared<OffloadedMatrix>(format);
  matrix->host = std::static_pointer_cast<const cpu::CpuMatrix>(packed);
  matrix->bytes = host().packed_bytes(packed->format());
  const std::shared_ptr<Pages>& pages = matrix->host->memory;
  matrix->memory = last_pages_.lock();
  if (!matrix->memory || matrix->memory->pages != pages)
    last_pages_ = matrix->memory = std::make_shared<WeightPages>(WeightPages{pages});
  constexpr std::int64_t kPage = 4096;
  const auto end =
      static_cast<std::int64_t>(matrix->host->packed.data - pages->data() + matrix->bytes);
  matrix->memory->used_bytes = round_up(end, kPage);
  return matrix;
}

std::shared_ptr<const Matrix> OffloadBackend::pack(const MatrixFormat& format,
                                                   WeightSource& source) {
  if (!format.is_offloaded) return CudaBackend::pack(format, source);
  return offloaded(format, host().pack(format, source));
}

std::shared_ptr<const Matrix> OffloadBackend::pack(const MatrixFormat& format,
                                                   const quant::QuantizedSource& source) {
  if (!format.is_offloaded) return CudaBackend::pack(format, source);
  return offloaded(format, host().pack(format, source));
}

std::shared_ptr<const Matrix> OffloadBackend::pack(const MatrixFormat& format,
                                                   const quant::Int8Matrix& source,
                                                   std::int64_t first_row) {
  if (!format.is_offloaded) return CudaBackend::pack(format, source, first_row);
  return offloaded(format, host().pack(format, source, first_row));
}

bool OffloadBackend::supports(const MatrixFormat& format) const {
  return format.is_offloaded ? host().supports(format) : CudaBackend::supports(format);
}

bool OffloadBackend::requantizes(const MatrixFormat& format) const {
  return format.is_offloaded ? host().requantizes(format) : CudaBackend::requantizes(format);
}

std::uint64_t OffloadBackend::packed_bytes(const MatrixFormat& format) const {
  return format.is_offloaded ? 0 : CudaBackend::packed_bytes(format);
}

std::uint64_t OffloadBackend::scratch_bytes(const MatrixFormat& format) const {
  return format.is_offloaded ? 0 : CudaBackend::scratch_bytes(format);
}

std::uint64_t OffloadBackend::offloaded_bytes(const MatrixFormat& format) const {
  if (!format.is_offloaded) return 0;
  // Beside its blocks, a matrix may have a scale for each row and an index for each column.
  const std::int64_t side_values =
      (format.is_quantized() ? format.rows : 0) + (format.scheme.has_permutation ? format.cols : 0);
  return host().packed_bytes(format) + side_values * sizeof(float);
}

std::uint64_t OffloadBackend::streaming_bytes(std::span<const MatrixFormat> group,
                                              int experts) const {
  std::uint64_t bytes = 0;
  std::int64_t weights = 0;
  for (const MatrixFormat& format : group) {
    bytes += WeightStreamer::workspace_bytes(format, offloaded_bytes(format), properties());
    weights += format.rows * format.cols;
  }
  return bytes * std::clamp<std::int64_t>(experts, 1, experts_in_chunk(weights));
}

Tensor OffloadBackend::squared_row_norms(const Matrix& matrix) {
  if (!matrix.format().is_offloaded) return CudaBackend::squared_row_norms(matrix);
  return upload(host().download<float>(host().squared_row_norms(*as_offloaded(matrix).host)));
}

bool OffloadBackend::streams(std::span<const Weights> group, std::int64_t rows) {
  // LLM.int8 quantizes its activations, which a matmul with dequantized weights would not.
  return rows >= kMinStreamedRows && std::ranges::none_of(group, [](const Weights& weights) {
           return weights.matrix->format().is_llm_int8();
         });
}

std::vector<Weights> OffloadBackend::for_cpu(std::span<const Weights> group) {
  std::vector<Weights> own;
  own.reserve(group.size());
  for (const auto& [packed, bias, gain] : group) {
    KBIT_CHECK(!gain);
    const OffloadedMatrix& matrix = as_offloaded(*packed);
    if (bias && !matrix.host_bias) matrix.host_bias = host().upload(download<float>(bias));
    own.push_back({matrix.host, bias ? matrix.host_bias : Tensor()});
  }
  return own;
}

// Kernels write the input to pinned memory and read the result from there. So a trip to the CPU
// costs one wait, and all of the GPU's work between two trips can be one CUDA graph.
Tensor OffloadBackend::multiply_on_cpu(const Tensor& x, const Tensor& choices,
                                       const LinearOptions& options, const CpuMatmul& matmul) {
  const bool was_in_step = is_in_step();
  const Tensor input = host_temporary(DType::float32, x.rows(), x.cols());
  copy(options.norm != nullptr ? normalize(x, *options.norm) : x, input, Into::replace);
  Tensor cpu_choices;
  if (choices) {
    cpu_choices = host().temporary(DType::int32, choices.rows(), choices.cols());
    read(choices, cpu_choices.data<std::int32_t>());
  } else {
    wait();
  }
  const Tensor cpu_input = host().temporary(DType::float32, x.rows(), x.cols());
  host().write(cpu_input, input.data<float>());
  const Tensor result = matmul(
      cpu_input, cpu_choices,
      {.activation = options.activation, .gated = options.gated, .softcap = options.softcap});
  const Tensor output = host_temporary(DType::float32, result.rows(), result.cols());
  host().read(result, output.data<float>());
  if (was_in_step) begin_step();
  stream().launch(Fence(), {});
  return scale_add(output, 1, options.residual);
}

Tensor OffloadBackend::linear(const Tensor& x, std::span<const Weights> group,
                              const LinearOptions& options) {
  if (!is_offloaded(group)) return CudaBackend::linear(x, group, options);
  if (streams(group, x.rows())) return CudaBackend::linear(x, streamer().stream(group), options);
  const std::vector<Weights> own = for_cpu(group);
  return multiply_on_cpu(x, {}, options,
                         [&](const Tensor& input, const Tensor&, const LinearOptions& steps) {
                           return host().linear(input, own, steps);
                         });
}

void OffloadBackend::linear_backward(const Tensor& dy, std::span<const Weights> group,
                                     const Tensor& dx, Into into) {
  if (!is_offloaded(group)) return CudaBackend::linear_backward(dy, group, dx, into);
  CudaBackend::linear_backward(dy, streamer().stream(group), dx, into);
}

// A fused backward step would keep its dequantized weights on the GPU, so adapters on offloaded
// matrices take separate operations.

bool OffloadBackend::fuses_lora(std::span<const Weights> group, std::int64_t rank,
                                bool is_packed) const {
  return !is_offloaded(group) && CudaBackend::fuses_lora(group, rank, is_packed);
}

Tensor OffloadBackend::multi_lora_linear(const Tensor& x, std::span<const Weights> group,
                                         std::span<const LoraSegment> updates,
                                         const LinearOptions& options) {
  if (!is_offloaded(group)) return CudaBackend::multi_lora_linear(x, group, updates, options);
  // NOLINTNEXTLINE(bugprone-parent-virtual-call): the fallback calls `linear`.
  return LoraOps::multi_lora_linear(x, group, updates, options);
}

}  // namespace kbit::cuda
