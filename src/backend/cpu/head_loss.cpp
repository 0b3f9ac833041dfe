// A frozen head with its loss and its backward step, where no logit reaches memory as a float.
// A slab of logits becomes exp(logit - the slab's largest), and is rounded as a gradient at once.
// What that lacks of the softmax is one factor, which later goes into the slab's scale.
#include <algorithm>
#include <cmath>

#include "backend/cpu/linear_backward.h"
#include "backend/cpu/prepared_input.h"

namespace kbit::cpu {
namespace {

class HeadLoss {
 public:
  HeadLoss(CpuBackend& cpu, const Tensor& hidden, const Weights& head, const Tensor& targets)
      : machine_(cpu.machine()),
        kernels_(machine_.kernels),
        head_(on_cpu(*head.matrix)),
        targets_(targets.data<TokenId>()),
        tokens_(hidden.rows()),
        input_(machine_, hidden, Slots::in_order(tokens_, kernels_), nullptr, head_.input),
        gradient_(cpu, {&head, 1}, tokens_),
        tops_(cpu.temporary(DType::float32, tokens_, gradient_.slabs())),
        sums_(cpu.temporary(DType::float32, tokens_, gradient_.slabs())),
        target_slabs_(cpu.temporary(DType::float32, tokens_, kSlab)),
        target_logits_(cpu, tokens_),
        is_first_in_slab_(cpu, tokens_) {}

  const RoundedGradient& run(const Tensor& losses, float weight) const {
    {
      const auto zone = machine_.zone("head");
      const std::int64_t length = task_tokens(tokens_, kernels_);
      const std::int64_t slabs = gradient_.slabs();
      const Scratch<float> tiles(losses.backend(), machine_.pool.size() * length * kSlab);
      machine_.pool.run(divide_up(tokens_, length) * slabs, [&](std::int64_t task, int thread) {
        const std::int64_t token = task / slabs * length;
        multiply(task % slabs, token, std::min(length, tokens_ - token),
                 tiles.at(thread * length * kSlab));
      });
    }
    const auto zone = machine_.zone("loss");
    // Tokens of one tile share its cache lines.
    const std::int64_t width = kernels_.tile_tokens;
    machine_.pool.run(divide_up(tokens_, width), [&](std::int64_t tile, int) {
      for (std::int64_t t = tile * width; t < std::min(tokens_, (tile + 1) * width); ++t)
        settle(t, weight, losses.data<float>(t));
    });
    return gradient_;
  }

 private:
  std::int64_t count_in(std::int64_t slab) const {
    return std::min<std::int64_t>(kSlab, head_.rows() - slab * kSlab);
  }

  void multiply(std::int64_t slab, std::int64_t first, std::int64_t tokens, float* logits) const {
    const std::int64_t count = count_in(slab);
    const std::int64_t width = kernels_.tile_tokens;
    const std::int64_t strips = divide_up(count, kernels_.strip_rows);
    WishList wishes;
    gradient_.wish(0, slab * kSlab, first, tokens, wishes);
    kernels_.multiply({.matrix = &head_.packed,
                       .first_strip = slab * kSlab / kernels_.strip_rows,
                       .strips = static_cast<int>(strips),
                       .input = input_.get(),
                       .first_token = first,
                       .tokens = static_cast<int>(tokens),
                       .out = logits,
                       .wishes = &wishes});

    alignas(kLine) float rows[kMostTileTokens][kSlab];
    for (std::int64_t token = first; token < first + tokens; token += width) {
      const std::int64_t own = std::min(width, first + tokens - token);
      for (std::int64_t t = 0; t < own; ++t, logits += strips * kernels_.strip_rows) {
        std::copy_n(logits, count, rows[t]);
        tops_.data<float>(token + t)[slab] = kernels_.largest(logits, count);
      }
      for (std::int64_t t = 0; t < own; ++t) exponentiate(slab, token + t, rows[t]);
      gradient_.put(rows[0], kSlab, 0, slab * kSlab, token);
    }
  }

  void exponentiate(std::int64_t slab, std::int64_t token, float* row) const {
    const bool has_target = targets_[token] / kSlab == slab;
    if (has_target) {
      float* target = row + targets_[token] % kSlab;
      target_logits_[token] = *target;
      is_first_in_slab_[token] = std::find(row, target, *target) == target ? 1 : 0;
    }
    sums_.data<float>(token)[slab] =
        kernels_.exponentiate(row, count_in(slab), tops_.data<float>(token)[slab]);
    if (has_target) std::copy_n(row, count_in(slab), target_slabs_.data<float>(token));
  }

  /// Finds a token's loss and scales its slabs. The one with the target is rounded anew.
  void settle(std::int64_t token, float weight, float* loss) const {
    const std::int64_t slabs = gradient_.slabs();
    float* factors = tops_.data<float>(token);
    const float top = kernels_.largest(factors, slabs);
    const std::int64_t top_slab = std::find(factors, factors + slabs, top) - factors;
    kernels_.exponentiate(factors, slabs, top);
    double total = 0;
    for (std::int64_t slab = 0; slab < slabs; ++slab)
      total += double{factors[slab]} * sums_.data<float>(token)[slab];
    const float gap = top - target_logits_[token];
    loss[0] = gap + static_cast<float>(std::log(total));
    // As in argmax, the lowest id wins a tie.
    loss[1] = gap == 0 && top_slab == targets_[token] / kSlab ? is_first_in_slab_[token] : 0;

    const auto share = static_cast<float>(weight / total);
    for (std::int64_t slab = 0; slab < slabs; ++slab) {
      factors[slab] = (factors[slab] < kLeastShare ? 0 : factors[slab]) * share;
      gradient_.scale(slab, token, factors[slab]);
    }
    const std::int64_t slab = targets_[token] / kSlab;
    float* row = target_slabs_.data<float>(token);
    kernels_.scale_add(row, factors[slab], nullptr, count_in(slab), row);
    row[targets_[token] % kSlab] -= weight;
    gradient_.replace(row, 0, slab * kSlab, token);
  }

  Machine& machine_;
  const Kernels& kernels_;
  const CpuMatrix& head_;
  const TokenId* targets_;
  const std::int64_t tokens_;
  const PreparedInput input_;
  const RoundedGradient gradient_;
  /// [token][slab]: the largest logit, and Σ exp(logit - that).
  const Tensor tops_;
  const Tensor sums_;
  /// For each token, those terms of the slab that holds its target.
  const Tensor target_slabs_;
  const Scratch<float> target_logits_;
  /// 1 if no earlier logit of that slab equals the target's, and otherwise 0.
  const Scratch<float> is_first_in_slab_;
};

}  // namespace

bool CpuBackend::fuses_loss(const LmHead& head) const {
  return has_integers(on_cpu(*head.weights.matrix).packed.layout) && head.softcap == 0 &&
         !head.weights.bias && !head.weights.gain;
}

void CpuBackend::head_loss(const Tensor& hidden, const LmHead& head, const Tensor& targets,
                           const Tensor& losses, float weight, const Tensor& d_hidden) {
  if (!fuses_loss(head)) return Backend::head_loss(hidden, head, targets, losses, weight, d_hidden);
  const HeadLoss loss(*this, hidden, head.weights, targets);
  multiply_transposed(machine_, loss.run(losses, weight), {&head.weights, 1}, d_hidden,
                      Into::replace);
}

}  // namespace kbit::cpu
