// Sampling, the cross-entropy loss, and the divergence from a teacher.
#include <algorithm>
#include <bit>

#include "backend/cuda/cuda_backend.h"
#include "backend/cuda/kernels/sampling_loss.h"

namespace kbit::cuda {

Tensor CudaBackend::sample(const Tensor& logits, std::span<const SampleRequest> requests) {
  std::vector<SampleRule> rules;
  std::vector<TokenId> seen;
  for (const SampleRequest& request : requests) {
    const std::int64_t first = std::ssize(seen);
    if (request.sampling.repetition_penalty != 1) {
      seen.insert(seen.end(), request.history.begin(), request.history.end());
      std::sort(seen.begin() + first, seen.end());
      seen.erase(std::unique(seen.begin() + first, seen.end()), seen.end());
    }
    rules.push_back(
        {request.sampling, noise_key(request), narrow(first), narrow(std::ssize(seen) - first)});
  }
  Tensor ids = temporary(DType::int32, logits.rows(), 1);
  const Tensor sent_rules = send(rules.data(), rules.size() * sizeof(SampleRule));
  // The size is a power of two, so that it seldom changes and a step's CUDA graph can be replayed.
  const Tensor penalized = temporary(DType::int32, std::bit_ceil(seen.size()), 1);
  write(penalized.slice(0, std::ssize(seen)), seen.data());
  stream_->launch(Sample{rows_of(logits), narrow(logits.cols()), sent_rules.data<SampleRule>(),
                         penalized.data<TokenId>(), ids.data<TokenId>()},
                  {logits.rows()});
  return ids;
}

void CudaBackend::cross_entropy(const Tensor& logits, const Tensor& targets, const Tensor& losses,
                                float weight) {
  stream_->launch(CrossEntropy{rows_of(logits), narrow(logits.cols()), targets.data<TokenId>(),
                               losses.data<float>(), narrow(losses.cols()), weight},
                  {logits.rows()});
}

void CudaBackend::divergence(const Tensor& logits, const Tensor& teacher_logits,
                             const DivergenceParams& params, const Tensor& losses, float weight) {
  stream_->launch(
      TeacherDivergence{rows_of(logits), rows_of(teacher_logits), narrow(logits.cols()),
                        params.beta, 1 / params.temperature, losses.data<float>(), weight},
      {logits.rows()});
}

}  // namespace kbit::cuda
