// The arguments of the MoE kernels in moe.cu, around the experts' matmuls in gemv.cu:
//
//   top-k     weights[t] = the k largest of softmax(logits[t]), optionally renormalized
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
  bool renormalize;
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
