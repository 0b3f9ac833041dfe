// What the GPU's matmuls have in common. A few tokens take a GEMV kernel, which reads the packed
// weights. More take a GEMM: weights are dequantized into a panel, which cuBLASLt multiplies by.
#pragma once

#include <span>

#include "backend/cuda/cuda_backend.h"
#include "backend/cuda/kernels/norm_rope.h"
#include "backend/cuda/matrix.h"

namespace kbit::cuda {

/// Above this many tokens, it pays to dequantize weights for cuBLASLt.
inline constexpr std::int64_t kGemvMaxBatch = 96;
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

/// Whether TensorCoreGemv can take `weights`, with the same operand as `first`.
bool suits_tensor_cores(const Weights& weights, const Weights& first, const Properties& device);
/// Fills in all but the input and the LoRA terms.
GemvArgs gemv_args(std::span<const Weights> group, const LinearOptions& options, const Tensor& y);
/// Parts that differ in their layouts or column orders take separate launches.
void run_tensor_core_gemv(CudaBackend& gpu, const GemvArgs& args, const Operand& x);

/// y = norm(x) · groupᵀ + plus, without gains and biases. `plus` may be absent.
void dequantize_and_gemm(CudaBackend& gpu, const Tensor& x, const Norm* norm,
                         std::span<const Weights> group, const Tensor& y, const Tensor& plus);
/// Dequantizes the first `count` of `dequantize.bands`.
void run_dequantize(CudaBackend& gpu, const Dequantize& dequantize, int count);

}  // namespace kbit::cuda
