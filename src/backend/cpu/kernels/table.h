// Builds an instruction set's table of kernels from its vector layer.
#pragma once

#include "backend/cpu/kernels.h"
#include "backend/cpu/kernels/attention.h"
#include "backend/cpu/kernels/divergence.h"
#include "backend/cpu/kernels/elementwise.h"
#include "backend/cpu/kernels/lora.h"
#include "backend/cpu/kernels/matmul/float_gemm.h"
#include "backend/cpu/kernels/matmul/gemm_backward.h"
#include "backend/cpu/kernels/matmul/gemm_gemv.h"
#include "backend/cpu/kernels/matmul/int16_gemm.h"
#include "backend/cpu/kernels/matmul/quantize_activations.h"
#include "backend/cpu/kernels/matmul/transpose.h"
#include "backend/cpu/kernels/norm.h"
#include "backend/cpu/kernels/optimizer.h"
#include "backend/cpu/kernels/quantize.h"
#include "backend/cpu/kernels/recurrent.h"
#include "backend/cpu/kernels/roofline.h"
#include "backend/cpu/kernels/rope.h"
#include "backend/cpu/kernels/softmax.h"
#include "backend/cpu/kernels/tile_softmax.h"

namespace kbit::cpu {

/// All kernels, over the vector layer V.
template <class V>
inline constexpr Kernels kKernels{
    .panel_rows = 2 * V::kLanes,
    .tile_tokens = V::kTileTokens,
    .gemv_tokens = CodeBlocks<V, 1>::kGemvTokens,
    .zero_point = V::kZeroPoint,
    .table_max = kTableMax<V>,
    .scan_columns = RecurrentKernels<V>::kColumns,
    .sum_of_squares = Optimize<V>::sum_of_squares,
    .optimize = Optimize<V>::block,
    .quantize_4bit = Quantize<V>::codes,
    .quantize_blocks_to_int8 = Quantize<V>::bytes,
    .to_float16 = Quantize<V>::halves,
    .split_planes = BitPlaneSplitter<V>::split,
    .quantize_int8_row = Quantize<V>::row,
    .normalize = NormKernels<V>::normalize,
    .normalize_again = NormKernels<V>::normalize_again,
    .scale_add = Elementwise<V>::scale_add,
    .dot = Elementwise<V>::dot,
    .prepare = PrepareActivations<V>::prepare,
    .matmul = matmul<V>,
    .apply_epilogue = Elementwise<V>::apply_epilogue,
    .lora_shrink = LoraKernels<V>::shrink,
    .lora_expand = LoraKernels<V>::expand,
    .rope_neox = RopeKernels<V>::rope_neox,
    .rope_interleaved = RopeKernels<V>::rope_interleaved,
    .store_kv = Attention<V>::store_kv,
    .store_compressed = Attention<V>::store_compressed,
    .attend = Attention<V>::attend,
    .merge = Attention<V>::merge,
    .convolve = RecurrentKernels<V>::convolve,
    .scan = RecurrentKernels<V>::scan,
    .recall = RecurrentKernels<V>::recall,
    .arrange = NarrowGemm<V>::arrange,
    .float_gemm = float_gemm<V>,
    .int16 = int16_gemm_kernels<V>(),
    .transpose_floats = transpose_floats<V>,
    .transpose_float32 = Transpose<V>::float32,
    .transpose_k_block = Transpose<V>::requantize,
    .quantize_gradient = BackwardGemm<V>::quantize_gradient,
    .gemm_backward = BackwardGemm<V>::multiply,
    .row_squares = Transpose<V>::row_squares,
    .compress = Elementwise<V>::compress,
    .expand = Elementwise<V>::expand,
    .normalize_backward = NormKernels<V>::normalize_backward,
    .epilogue_backward = Elementwise<V>::epilogue_backward,
    .tile_softmax = TileSoftmax<V>::forward,
    .tile_softmax_backward = TileSoftmax<V>::backward,
    .exponentiate = Softmax<V>::exponentiate,
    .logit_sums = Softmax<V>::logit_sums,
    .divergence = DivergenceKernel<V>::run,
    .largest = Softmax<V>::largest,
    .sum_exp = Softmax<V>::sum_exp,
    .find_at_least = Softmax<V>::find_at_least,
    .stream = Roofline<V>::stream,
    .peak_dots = Roofline<V>::peak_dots,
};

/// The kernels of Base, with V's in place of those that use integer dot products.
template <class V, const Kernels& (*Base)()>
const Kernels& with_dots_of() {
  static const Kernels kOwn = [] {
    Kernels kernels = Base();
    kernels.zero_point = V::kZeroPoint;
    kernels.table_max = kTableMax<V>;
    kernels.prepare = PrepareActivations<V>::prepare;
    kernels.matmul = integer_matmul<V, Base>;
    kernels.int16 = int16_gemm_kernels<V>();
    kernels.transpose_k_block = Transpose<V>::requantize;
    kernels.quantize_gradient = BackwardGemm<V>::quantize_gradient;
    kernels.gemm_backward = BackwardGemm<V>::multiply;
    kernels.peak_dots = Roofline<V>::peak_dots;
    return kernels;
  }();
  return kOwn;
}

}  // namespace kbit::cpu
