// The arguments of the mixture-of-experts (MoE) operations in backend/ops/moe.h.
#pragma once

#include <cstdint>
#include <span>

#include "backend/tensor.h"

namespace kbit {

enum class RouterScore { softmax, sigmoid };

inline constexpr int kMaxExpertGroups = 32;

/// How a router turns a token's logits into its top-k experts and their routing weights:
///
///   score  = softmax(logits), or sigmoid(logits)
///   key    = logits with a softmax, or score + selection_bias with a sigmoid
///   weight = score / (the sum of the top-k scores, if `renormalize`) * scale * expert_scales
///
/// The experts with the largest keys are chosen, and the lower index wins a tie.
struct RouterParams {
  int top_k = 0;
  RouterScore score = RouterScore::softmax;
  bool renormalize = true;
  float scale = 1;
  /// Group-limited routing, as in DeepSeek-V3: the experts form `groups` equal runs, which are
  /// ranked by the sum of their two largest keys. Only the best `top_groups` runs are chosen from.
  int groups = 1;
  int top_groups = 1;

  bool limits_groups() const { return top_groups < groups; }
  bool operator==(const RouterParams&) const = default;
};

/// Added to the sum of the top-k scores, since sigmoids can all be zero.
inline constexpr float kRouterEpsilon = 1e-20F;

/// Each is [1, experts], or absent.
struct RouterTensors {
  Tensor selection_bias;
  Tensor expert_scales;
};

/// Each token's experts, by descending key, and their routing weights. Both are [tokens, top_k].
struct Routing {
  Tensor experts;
  Tensor weights;
};

/// gpt-oss's activation, of a gate g and an up projection u:
///
///   g' = min(g, limit)     u' = clamp(u, -limit, limit)
///   y = g' * sigmoid(alpha * g') * (u' + 1)
struct ClampedSwiglu {
  float alpha = 0;
  float limit = 0;

  bool operator==(const ClampedSwiglu&) const = default;
};

/// One expert's LoRA update, scale * x · aᵀ · bᵀ.
struct ExpertLora {
  /// [rank, inputs] and [outputs, rank]. They are absent for an expert without an update.
  Tensor a;
  Tensor b;
  float scale = 1;
  /// The transposes of frozen factors, which are faster for a few tokens. They may be absent.
  Tensor a_transposed;
  Tensor b_transposed;
  /// The backward pass adds to each of these gradients that is present.
  Tensor a_gradient;
  Tensor b_gradient;
};

/// Every expert's update to the columns of a grouped matmul's result from `column` on.
struct GroupedLora {
  std::span<const ExpertLora> experts;
  std::int64_t column = 0;
};

}  // namespace kbit
