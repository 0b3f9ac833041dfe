// Sampling with repetition penalty, temperature, top-k, top-p and min-p, without sorting the
// vocabulary. Each filter only raises a cut-off on the logits, and the Gumbel-max trick draws among
// the rest: token = argmax(logit / temperature + Gumbel noise).
#include <bit>
#include <cmath>
#include <functional>
#include <numbers>

#include "backend/cpu/cpu_backend.h"

namespace kbit::cpu {
namespace {

class RowSampler {
 public:
  /// `scratch` has room for `count` floats.
  RowSampler(const Kernels& kernels, float* logits, std::int64_t count, float* scratch)
      : kernels_(kernels), z_(logits), count_(count), scratch_(scratch) {}

  TokenId choose(const SampleRequest& request) const {
    const SamplingParams& sampling = request.sampling;
    if (sampling.repetition_penalty != 1) {
      // Two passes make sure that a repeated token is penalized once.
      for (const TokenId id : request.history) {
        scratch_[id] = penalized(z_[id], sampling.repetition_penalty);
      }
      for (const TokenId id : request.history) z_[id] = scratch_[id];
    }
    const float top = kernels_.largest(z_, count_);
    if (!std::isfinite(top)) return kNoToken;
    if (sampling.temperature == 0) return static_cast<TokenId>(next(0, top));

    float least = -HUGE_VALF;
    if (sampling.top_k > 0 && sampling.top_k < count_) least = kth_largest(sampling.top_k);
    if (sampling.top_p < 1) least = nucleus_edge(sampling, top, least);
    least = std::max(least, top + sampling.temperature * std::log(sampling.min_p));
    return noisy_best(request, top, least);
  }

 private:
  std::int64_t next(std::int64_t from, float least) const {
    return kernels_.find_at_least(z_, from, count_, least);
  }

  float kth_largest(int k) const {
    const std::span heap(scratch_, k);
    std::copy_n(z_, k, scratch_);
    std::ranges::make_heap(heap, std::greater());
    for (std::int64_t i = next(k, heap[0]); i < count_; i = next(i + 1, heap[0])) {
      std::ranges::pop_heap(heap, std::greater());
      heap.back() = z_[i];
      std::ranges::push_heap(heap, std::greater());
    }
    return heap[0];
  }

  /// The least logit among the most likely tokens that together reach `top_p`.
  float nucleus_edge(const SamplingParams& sampling, float top, float least) const {
    const float factor = std::min(1 / sampling.temperature, 1e30F);
    const float total = kernels_.sum_exp(z_, count_, top, factor, least);
    // Tokens below this could not fill the excluded probability mass even if all tokens were like
    // them.
    const float rare = (1 - sampling.top_p) * total / static_cast<float>(count_);
    least = std::max(least, std::min(top, top + std::log(rare) / factor));
    float* end = scratch_;
    for (std::int64_t i = next(0, least); i < count_; i = next(i + 1, least)) *end++ = z_[i];
    std::make_heap(scratch_, end);
    double mass = 0;
    do {
      std::pop_heap(scratch_, end--);
      mass += std::exp((*end - top) * factor);
    } while (end != scratch_ && mass < sampling.top_p * total);
    return *end;
  }

  TokenId noisy_best(const SampleRequest& request, float top, float least) const {
    // Gumbel noise from 32 bits spans less than this.
    constexpr float kNoiseSpan = 27;
    const float temperature = request.sampling.temperature;
    least = std::max(least, top - kNoiseSpan * temperature);
    const std::uint64_t key = noise_key(request);
    TokenId best = kNoToken;
    double best_score = -HUGE_VAL;
    // The noise is below (leading zeros + 1) · ln 2, which spares nearly all logarithms.
    const double per_zero = temperature * std::numbers::ln2;
    double to_beat = -HUGE_VAL;
    // Without top-k or top-p most tokens are candidates, so they are taken in runs.
    constexpr std::int64_t kRun = 64;
    for (std::int64_t i = next(0, least); i < count_; i = next(i, least)) {
      for (const std::int64_t end = std::min(count_, i + kRun); i < end; ++i) {
        const std::uint32_t noise = token_noise(key, static_cast<TokenId>(i));
        const double gap = static_cast<double>(z_[i]) - top;
        if (gap + std::countl_zero(noise) * per_zero < to_beat || !(z_[i] >= least)) continue;
        const double noisy = gap / temperature + gumbel(noise);
        if (noisy <= best_score) continue;
        best_score = noisy;
        best = static_cast<TokenId>(i);
        to_beat = best_score * temperature - per_zero;
      }
    }
    return best;
  }

  const Kernels& kernels_;
  float* z_;
  std::int64_t count_;
  float* scratch_;
};

}  // namespace

Tensor CpuBackend::sample(const Tensor& logits, std::span<const SampleRequest> requests) {
  const auto zone = machine_.zone("sampling");
  Tensor ids = temporary(DType::int32, logits.rows(), 1);
  const std::int64_t count = logits.cols();
  const Scratch<float> scratch(*this, machine_.pool.size() * count);
  machine_.for_each(logits.rows(), count, [&](std::int64_t row, int thread) {
    *ids.data<TokenId>(row) =
        RowSampler(machine_.kernels, logits.data<float>(row), count, scratch.at(thread * count))
            .choose(requests[row]);
  });
  return ids;
}

}  // namespace kbit::cpu
