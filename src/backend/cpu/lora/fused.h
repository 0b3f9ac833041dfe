// A group of products with adapters that are being trained. All that goes row by row (the norm, the
// activation, keeping, rounding and the adapters' thin products) is done on a band of tokens while
// it is in the cache. So the widest values, those before the activation and their gradients, never
// reach memory as floats.
#pragma once

#include "backend/cpu/cpu_backend.h"

namespace kbit::cpu {

/// What the forward step leaves to the backward one.
struct FusedLora {
  using Saved = BFloat16;
  static constexpr DType kSavedType = DType::bfloat16;
  /// A multiple of the rows in a tile of every float product.
  static constexpr std::int64_t kBandUnit = 24;

  struct Term : LoraFactors {
    std::int64_t rank() const { return a.rows(); }

    /// scale * dropout(x) · aᵀ
    Tensor middle;
  };

  struct Member {
    std::int64_t rows;
    /// Where it starts among the group's outputs, and where each is padded to whole blocks.
    std::int64_t column;
    std::int64_t place;
    /// Past the last term if it has none.
    size_t term;
  };

  static std::byte* saved_at(const Tensor& saved, std::int64_t token, std::int64_t place = 0) {
    return saved.data<std::byte>() + (token * saved.cols() + place) * sizeof(Saved);
  }

  std::vector<Weights> group;
  std::vector<Member> members;
  std::vector<Term> terms;
  Norm norm;
  LinearOptions steps;
  std::int64_t tokens;
  std::int64_t inputs;

  /// Before the norm, and before the bias and the activation.
  Tensor saved_x;
  Tensor saved_y;
  /// For each token, if there is a norm.
  Scratch<NormStats> moments;
};

/// As LinearBackward.
void fused_lora_backward(CpuBackend& cpu, const FusedLora& saved_state, const Tensor& dy,
                         const Tensor& dx, Into into);

}  // namespace kbit::cpu
