// What the GPU's matmuls have in common. A few tokens take a GEMV kernel, which reads the packed
// weights. More take a GEMM: weights are dequantized into a panel, which cuBLASLt multiplies by.
#pragma once

#include <span>

#include "backend/cuda/cuda_backend.h"
#include "backend/cuda/kernels/norm_rope.h"
#include "backend/cuda/matrix.h"

namespace kbit::cuda {

/// The most weights that are dequantized at once, outside lora_linear.
inline constexpr std::int64_t kPanelWeights = 1 << 27;

/// Activations as a matmul takes them, padded with zeros to the end of a tile.
struct Operand {
  Tensor values;
  /// If present, each row of the result must be multiplied by its scale.
  Tensor token_scales;
};

/// `norm` may be null.
Operand make_operand(CudaBackend& gpu, const Tensor& x, const Norm* norm,
                     const Arithmetic& arithmetic);
NormSpan span_of(const Norm& norm, std::int64_t rows, int heads = 1);
Epilogue epilogue_of(const LinearOptions& options);
/// Applies the gains and biases of `group` to its results, in place.
void add_biases(CudaBackend& gpu, const Rows& results, std::int64_t tokens,
                std::span<const Weights> group);

/// Whether a GEMV is faster than a GEMM at this batch size.
bool suits_gemv(std::span<const Weights> group, std::int64_t tokens, const Properties& device);
/// Backend::linear through a GEMV, whose epilogue also finishes the LoRA updates.
Tensor gemv(CudaBackend& gpu, const Tensor& x, std::span<const Weights> group,
            const LinearOptions& options, const ShrunkRows& lora = {});
/// Backend::lora_linear through a GEMV, without dropout.
Tensor lora_gemv(CudaBackend& gpu, const Tensor& x, std::span<const Weights> group,
                 std::span<const LoraFactors> terms, const LinearOptions& options);

/// y = norm(x) · groupᵀ + plus, without gains and biases. `plus` may be absent.
void dequantize_and_gemm(CudaBackend& gpu, const Tensor& x, const Norm* norm,
                         std::span<const Weights> group, const Tensor& y, const Tensor& plus);
/// Dequantizes the first `count` of `dequantize.bands`.
void run_dequantize(CudaBackend& gpu, const Dequantize& dequantize, int count);

}  // namespace kbit::cuda
