// The arguments of the kernels in sampling_loss.cu, which read logits [rows, vocabulary] with a
// thread block for each row:
//
//   sampling        id = argmax(logit / temperature + Gumbel noise), after top-k, top-p and min-p
//   cross-entropy   loss = logsumexp(z) - z[target];   z = weight · (softmax(z) - onehot(target))
//   divergence      the formulas of DivergenceParams, between z and a teacher's logits
#pragma once

#include "backend/cuda/rows.h"
#include "backend/sampling.h"

namespace kbit::cuda {

struct SampleRule {
  SamplingParams sampling;
  std::uint64_t noise_key;
  /// This row's range in Sample::penalized, in which no id comes twice.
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

/// `losses` is [rows, loss_cols]: the loss, 1 if the target is the argmax, and with 4 columns the
/// entropy and the mean logit. A `weight` of 0 leaves the logits alone.
struct CrossEntropy {
  Rows logits;
  int vocabulary;
  const TokenId* targets;
  float* losses;
  int loss_cols;
  float weight;
};

/// `losses` is [rows, 2]: the divergence, and the student's entropy. A `weight` of 0 leaves the
/// logits alone.
struct TeacherDivergence {
  Rows logits;
  Rows teacher_logits;
  int vocabulary;
  float beta;
  float inverse_temperature;
  float* losses;
  float weight;
};

}  // namespace kbit::cuda
