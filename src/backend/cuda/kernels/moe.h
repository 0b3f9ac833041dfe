// The arguments of the MoE kernels in moe.cu, around the experts' matmuls in gemv.cu:
//
//   top-k     weights[t] = the routing weights of the k best experts, as in RouterParams
//   LoRA      y[i] += scale · x[i] · aᵀ · bᵀ, with the factors of the expert choices[i]
//   combine   to[t] = residual[t] + Σⱼ weights[t][j] · y[t · k + j]
//
// logits is [tokens, experts], weights and choices are [tokens, k], and y is [tokens · k, cols].
#pragma once

#include "backend/cuda/kernels/gemv.h"

namespace kbit::cuda {

/// Grid: a warp for each token.
struct MoeRoute {
  const float* logits;
  int tokens;
  int experts;
  int top_k;
  bool is_sigmoid;
  bool renormalize;
  float scale;
  float epsilon;
  /// There are at most as many groups as a warp has lanes.
  int groups;
  int top_groups;
  /// Each has a value for every expert, or is null.
  const float* selection_bias;
  const float* expert_scales;
  std::int32_t* choices;
  float* weights;
};

/// Grid: a warp for each token.
struct MoeRouteBackward {
  MoeRoute route;
  const float* dy;
  float* dx;
};

/// Sorts the rows of a result into sets of at most `size` that weight an expert, and leaves the
/// other sets empty. Grid: one block.
struct GroupByExpert {
  const std::int32_t* choices;
  int rows;
  int experts;
  int size;
  ExpertRows* sets;
  int set_count;
};

/// One expert's LoRA factors: `a` is [rank, inputs] and `b` is [outputs, rank]. The rank may be 0.
struct ExpertFactors {
  Rows a;
  Rows b;
  int rank;
  float scale;
};

struct GroupedLoraArgs {
  const ExpertFactors* factors;
  const std::int32_t* choices;
  int rows;
  int max_rank;
  /// [rows, max_rank]
  Rows middle;
};

/// middle = scale · x · aᵀ. Grid: a warp for each value of `middle`.
struct GroupedLoraShrink {
  GroupedLoraArgs lora;
  Rows x;
  int cols;
  /// This many consecutive rows of `middle` use each row of `x`.
  int rows_per_input;
};

/// y += middle · bᵀ. Grid: a thread for each value of `y`.
struct GroupedLoraExpand {
  GroupedLoraArgs lora;
  Rows y;
  int cols;
};

/// ClampedSwiglu of `count` adjacent pairs of a gate and an up projection. With `dy` it writes the
/// gradients of the pairs instead. Grid: a thread for each pair.
struct ClampedGate {
  const float* pairs;
  std::int64_t count;
  float alpha;
  float limit;
  const float* dy;
  float* to;
};

/// Grid: a thread for every eight values of `to`.
struct MoeCombine {
  Rows y;
  const float* weights;
  int top_k;
  Rows residual;
  Rows to;
  int tokens;
  int cols;
};

/// Grid: a warp for each row of `y`.
struct MoeCombineBackward {
  Rows y;
  const float* weights;
  int top_k;
  Rows dy;
  Rows d_rows;
  float* d_weights;
  int rows;
  int cols;
};

}  // namespace kbit::cuda
