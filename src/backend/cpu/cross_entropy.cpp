// Cross-entropy, alone and fused with a frozen LM head and its backward pass. The fused form never
// stores the logits [tokens, vocabulary] as floats:
//
//   z = hidden · Wᵀ     loss = logsumexp(z) - z[target]
//   d_hidden = weight · (softmax(z) - onehot(target)) · W
//
// Each K-block of logits becomes exp(z - the K-block's maximum), and is quantized as a gradient at
// once. That differs from the softmax by one factor, which later goes into the K-block's scale.
#include <algorithm>
#include <cmath>

#include "backend/cpu/matmul_backward.h"
#include "backend/cpu/prepared_input.h"

namespace kbit::cpu {
namespace {

class FusedCrossEntropy {
 public:
  FusedCrossEntropy(CpuBackend& cpu, const Tensor& hidden, const Weights& head,
                    const Tensor& targets, const Tensor& losses, float weight)
      : machine_(cpu.machine()),
        kernels_(machine_.kernels),
        head_(on_cpu(*head.matrix)),
        targets_(targets.data<TokenId>()),
        losses_(losses),
        weight_(weight),
        tokens_(hidden.rows()),
        input_(machine_, hidden, Slots::in_order(tokens_, kernels_), nullptr, head_.input),
        gradient_(cpu, {&head, 1}, tokens_),
        tops_(cpu.temporary(DType::float32, tokens_, gradient_.k_blocks())),
        sums_(cpu.temporary(DType::float32, tokens_, gradient_.k_blocks())),
        target_k_blocks_(cpu.temporary(DType::float32, tokens_, kKBlock)),
        logit_sums_(cpu, has_statistics() ? tokens_ * gradient_.k_blocks() : 1),
        target_logits_(cpu, tokens_),
        is_first_in_k_block_(cpu, tokens_) {}

  const QuantizedGradient& run() const {
    {
      const auto zone = machine_.zone("head");
      const std::int64_t length = task_tokens(tokens_, kernels_);
      const std::int64_t k_blocks = gradient_.k_blocks();
      const Scratch<float> tiles(losses_.backend(), machine_.pool.size() * length * kKBlock);
      machine_.pool.run(divide_up(tokens_, length) * k_blocks, [&](std::int64_t task, int thread) {
        const std::int64_t token = task / k_blocks * length;
        multiply(task % k_blocks, token, std::min(length, tokens_ - token),
                 tiles.at(thread * length * kKBlock));
      });
    }
    const auto zone = machine_.zone("loss");
    // Tokens of one tile share its cache lines.
    const std::int64_t width = kernels_.tile_tokens;
    machine_.pool.run(divide_up(tokens_, width), [&](std::int64_t tile, int) {
      for (std::int64_t t = tile * width; t < std::min(tokens_, (tile + 1) * width); ++t) settle(t);
    });
    return gradient_;
  }

 private:
  bool has_statistics() const { return losses_.cols() > 2; }
  std::int64_t count_in(std::int64_t k_block) const {
    return std::min<std::int64_t>(kKBlock, head_.rows() - k_block * kKBlock);
  }

  void multiply(std::int64_t k_block, std::int64_t first, std::int64_t tokens,
                float* logits) const {
    const std::int64_t count = count_in(k_block);
    const std::int64_t width = kernels_.tile_tokens;
    const std::int64_t panels = divide_up(count, kernels_.panel_rows);
    PrefetchQueue prefetches;
    if (weight_ != 0) gradient_.prefetch_into(0, k_block * kKBlock, first, tokens, prefetches);
    kernels_.matmul({.matrix = &head_.packed,
                     .first_panel = k_block * kKBlock / kernels_.panel_rows,
                     .panels = static_cast<int>(panels),
                     .input = input_.get(),
                     .first_token = first,
                     .tokens = static_cast<int>(tokens),
                     .out = logits,
                     .prefetches = &prefetches});

    alignas(kLine) float rows[kMaxTileTokens][kKBlock];
    for (std::int64_t token = first; token < first + tokens; token += width) {
      const std::int64_t own = std::min(width, first + tokens - token);
      for (std::int64_t t = 0; t < own; ++t, logits += panels * kernels_.panel_rows) {
        std::copy_n(logits, count, rows[t]);
        tops_.data<float>(token + t)[k_block] = kernels_.largest(logits, count);
      }
      for (std::int64_t t = 0; t < own; ++t) exponentiate(k_block, token + t, rows[t]);
      if (weight_ != 0) gradient_.put(rows[0], kKBlock, 0, k_block * kKBlock, token);
    }
  }

  void exponentiate(std::int64_t k_block, std::int64_t token, float* row) const {
    const bool has_target = targets_[token] / kKBlock == k_block;
    if (has_target) {
      float* target = row + targets_[token] % kKBlock;
      target_logits_[token] = *target;
      is_first_in_k_block_[token] = std::find(row, target, *target) == target ? 1 : 0;
    }
    const float top = tops_.data<float>(token)[k_block];
    if (has_statistics()) {
      logit_sums_[token * gradient_.k_blocks() + k_block] =
          kernels_.logit_sums(row, count_in(k_block), top);
    }
    sums_.data<float>(token)[k_block] = kernels_.exponentiate(row, count_in(k_block), top);
    if (has_target) std::copy_n(row, count_in(k_block), target_k_blocks_.data<float>(token));
  }

  /// Writes a token's entropy and mean logit, given its largest logit.
  void write_statistics(std::int64_t token, float top) const {
    const std::int64_t k_blocks = gradient_.k_blocks();
    double total = 0;
    double weighted = 0;
    double plain = 0;
    for (std::int64_t k_block = 0; k_block < k_blocks; ++k_block) {
      const LogitSums& own = logit_sums_[token * k_blocks + k_block];
      const double sum = sums_.data<float>(token)[k_block];
      const float gap = tops_.data<float>(token)[k_block] - top;
      const double factor = std::exp(gap);
      total += factor * sum;
      weighted += factor * (own.weighted + gap * sum);
      plain += own.plain;
    }
    losses_.data<float>(token)[2] = static_cast<float>(std::log(total) - weighted / total);
    losses_.data<float>(token)[3] = static_cast<float>(plain / static_cast<double>(head_.rows()));
  }

  /// Computes a token's loss and rescales its K-blocks. The one with the target is quantized again.
  void settle(std::int64_t token) const {
    float* loss = losses_.data<float>(token);
    const std::int64_t k_blocks = gradient_.k_blocks();
    float* factors = tops_.data<float>(token);
    const float top = kernels_.largest(factors, k_blocks);
    const std::int64_t top_k_block = std::find(factors, factors + k_blocks, top) - factors;
    if (has_statistics()) write_statistics(token, top);
    kernels_.exponentiate(factors, k_blocks, top);
    double total = 0;
    for (std::int64_t k_block = 0; k_block < k_blocks; ++k_block)
      total += double{factors[k_block]} * sums_.data<float>(token)[k_block];
    const float gap = top - target_logits_[token];
    loss[0] = gap + static_cast<float>(std::log(total));
    // As in argmax, the lowest id wins a tie.
    loss[1] =
        gap == 0 && top_k_block == targets_[token] / kKBlock ? is_first_in_k_block_[token] : 0;
    if (weight_ == 0) return;

    const auto normalizer = static_cast<float>(weight_ / total);
    for (std::int64_t k_block = 0; k_block < k_blocks; ++k_block) {
      factors[k_block] = (factors[k_block] < kMinProbability ? 0 : factors[k_block]) * normalizer;
      gradient_.scale(k_block, token, factors[k_block]);
    }
    const std::int64_t k_block = targets_[token] / kKBlock;
    float* row = target_k_blocks_.data<float>(token);
    kernels_.scale_add(row, factors[k_block], nullptr, count_in(k_block), row);
    row[targets_[token] % kKBlock] -= weight_;
    gradient_.replace(row, 0, k_block * kKBlock, token);
  }

  Machine& machine_;
  const Kernels& kernels_;
  const CpuMatrix& head_;
  const TokenId* targets_;
  const Tensor& losses_;
  const float weight_;
  const std::int64_t tokens_;
  const PreparedInput input_;
  const QuantizedGradient gradient_;
  /// [token][K-block]: the largest logit, and Σ exp(logit - that).
  const Tensor tops_;
  const Tensor sums_;
  /// For each token, the exponentials of the K-block that holds its target.
  const Tensor target_k_blocks_;
  /// [token][K-block], if the statistics are wanted.
  const Scratch<LogitSums> logit_sums_;
  const Scratch<float> target_logits_;
  /// 1 if no earlier logit of that K-block equals the target's, and otherwise 0.
  const Scratch<float> is_first_in_k_block_;
};

}  // namespace

void CpuBackend::cross_entropy(const Tensor& logits, const Tensor& targets, const Tensor& losses,
                               float weight) {
  const auto zone = machine_.zone("loss");
  const Kernels& kernels = machine_.kernels;
  machine_.for_each(logits.rows(), logits.cols(), [&](std::int64_t row, int) {
    float* z = logits.data<float>(row);
    const TokenId target = *targets.data<TokenId>(row);
    const float top = kernels.largest(z, logits.cols());
    const float gap = top - z[target];
    const bool is_argmax = gap == 0 && std::find(z, z + target, top) == z + target;
    const bool has_statistics = losses.cols() > 2;
    const LogitSums sums = has_statistics ? kernels.logit_sums(z, logits.cols(), top) : LogitSums{};
    const float total = weight == 0 ? kernels.sum_exp(z, logits.cols(), top, 1, -HUGE_VALF)
                                    : kernels.exponentiate(z, logits.cols(), top);
    *losses.data<float>(row) = gap + std::log(total);
    losses.data<float>(row)[1] = is_argmax ? 1 : 0;
    if (has_statistics) {
      losses.data<float>(row)[2] = std::log(total) - sums.weighted / total;
      losses.data<float>(row)[3] = sums.plain / static_cast<float>(logits.cols());
    }
    if (weight == 0) return;
    z[target] -= total;
    kernels.scale_add(z, weight / total, nullptr, logits.cols(), z);
  });
}

bool CpuBackend::fuses_loss(const LmHead& head) const {
  const CpuMatrix& matrix = on_cpu(*head.weights.matrix);
  return has_integers(matrix.packed.layout) && !matrix.column_order && head.softcap == 0 &&
         !head.weights.bias && !head.weights.gain;
}

void CpuBackend::head_loss(const Tensor& hidden, const LmHead& head, const Tensor& targets,
                           const Tensor& losses, float weight, const Tensor& d_hidden) {
  if (!fuses_loss(head)) return Backend::head_loss(hidden, head, targets, losses, weight, d_hidden);
  const FusedCrossEntropy loss(*this, hidden, head.weights, targets, losses, weight);
  const QuantizedGradient& d_logits = loss.run();
  if (weight != 0)
    matmul_transposed(machine_, d_logits, {&head.weights, 1}, d_hidden, Into::replace);
}

}  // namespace kbit::cpu
