// The steps that the GPU's kinds of product share.
#pragma once

#include <span>

#include "backend/cuda/cuda_backend.h"
#include "backend/cuda/kernels/norm_rope.h"
#include "backend/cuda/matrix.h"

namespace kbit::cuda {

/// Above this many tokens, it pays to decode weights for cuBLASLt.
inline constexpr std::int64_t kMostFastTokens = 96;
/// The most weights that are decoded at once, outside adapted_linear.
inline constexpr std::int64_t kPanelWeights = 1 << 27;

/// Tokens as a product takes them, with zeros up to the end of a tile.
struct Operand {
  Tensor values;
  /// If present, each row of the product must be multiplied by its own.
  Tensor token_scales;
};

/// `norm` may be null.
Operand make_operand(CudaBackend& gpu, const Tensor& x, const Norm* norm,
                     const Arithmetic& arithmetic);
NormSpan span_of(const Norm& norm, std::int64_t rows, int heads = 1);
Epilogue epilogue_of(const LinearOptions& options);
/// Applies the gains and biases of `group` to its products, in place.
void add_biases(CudaBackend& gpu, const Rows& products, std::int64_t tokens,
                std::span<const Weights> group);

/// Whether TensorCoreGemv can take `weights` together with `first`.
bool suits_tensor_cores(const Weights& weights, const Weights& first, const Properties& device);
/// All but the input and the terms of adapters.
GemvArgs describe_products(std::span<const Weights> group, const LinearOptions& options,
                           const Tensor& y);
/// With experts, `sets` is the number of ExpertRows.
void run_fast_products(CudaBackend& gpu, TensorCoreGemv products, const Operand& x,
                       int tokens_in_set, std::int64_t sets);
void run_fast_products(CudaBackend& gpu, const GemvArgs& products, const Operand& x);

/// y = the products of many tokens, without gains and biases, + `plus`, which may be absent.
void multiply_by_panels(CudaBackend& gpu, const Tensor& x, const Norm* norm,
                        std::span<const Weights> group, const Tensor& y, const Tensor& plus);
/// `decode.bands` has `count` of them.
void run_decode(CudaBackend& gpu, const Dequantize& decode, int count);

}  // namespace kbit::cuda
