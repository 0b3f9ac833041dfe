// The arguments of the kernels in head.cu. Each takes a block for every row of logits.
#pragma once

#include "backend/cuda/rows.h"
#include "backend/sampling.h"

namespace kbit::cuda {

struct SampleRule {
  SamplingParams sampling;
  std::uint64_t noise_key;
  /// Its part of Sample::penalized, in which no id comes twice.
  int first_penalized;
  int penalized_count;
};

struct Sample {
  Rows logits;
  int vocabulary;
  const SampleRule* rules;
  const TokenId* penalized;
  TokenId* ids;
};

/// As Backend::cross_entropy.
struct CrossEntropy {
  Rows logits;
  int vocabulary;
  const TokenId* targets;
  float* losses;
  float weight;
};

}  // namespace kbit::cuda
