// QLoRA's linear layer (Dettmers et al., 2023), fused for training:
//
//   x' = norm(x);   y = activation(x' · Wᵀ + scale · dropout(x') · Aᵀ · Bᵀ + bias) + residual
//
// W is a group of quantized matrices, A is [rank, inputs] and B is [outputs, rank]. All that goes
// row by row (the norm, the activation, saving, quantizing and the LoRA matmuls) is done on a band
// of tokens while it is in the CPU's cache. So the widest values, those before the activation and
// their gradients, never reach memory as float32.
#pragma once

#include "backend/cpu/cpu_backend.h"

namespace kbit::cpu {

/// What the forward pass saves for the backward pass.
struct FusedLora {
  using Saved = BFloat16;
  static constexpr DType kSavedType = DType::bfloat16;
  /// The tokens in a band: a multiple of the rows in every register tile of the float GEMM.
  static constexpr std::int64_t kBandUnit = 24;

  struct Term : LoraFactors {
    std::int64_t rank() const { return a.rows(); }

    /// scale * dropout(x) · aᵀ
    Tensor middle;
  };

  struct Member {
    std::int64_t rows;
    /// Its first column among the group's outputs, and the same with each member padded to whole
    /// blocks.
    std::int64_t column;
    std::int64_t place;
    /// The index of its term, or `terms.size()` if it has none.
    size_t term;
  };

  static std::byte* saved_at(const Tensor& saved, std::int64_t token, std::int64_t place = 0) {
    return saved.data<std::byte>() + (token * saved.cols() + place) * sizeof(Saved);
  }

  std::vector<Weights> group;
  std::vector<Member> members;
  std::vector<Term> terms;
  Norm norm;
  LinearOptions epilogue;
  std::int64_t tokens;
  std::int64_t inputs;

  /// The saved activations: x before the norm, and y before the bias and the activation.
  Tensor saved_x;
  Tensor saved_y;
  /// Each token's statistics, if there is a norm.
  Scratch<NormStats> norm_stats;
};

/// Adds to the gradients of A and B, and computes `dx` unless it is absent.
void fused_lora_backward(CpuBackend& cpu, const FusedLora& saved_state, const Tensor& dy,
                         const Tensor& dx, Into into);

}  // namespace kbit::cpu
