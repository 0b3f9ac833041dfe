// The LM head, alone and fused with sampling or with the cross-entropy loss. A back end overrides
// the fused forms to avoid materializing all the logits.
#pragma once

#include <cstdint>
#include <span>

#include "backend/ops/linear.h"
#include "backend/ops/sampling.h"

namespace kbit {

/// The output projection, with the softcap of its logits.
struct LmHead {
  Weights weights;
  float softcap = 0;
};

/// The generalized Jensen-Shannon divergence (Agarwal et al. 2024, "On-policy distillation of
/// language models") between a student p and a teacher q, both softmax(logits / temperature):
///
///   beta = 0    KL(q ‖ p)
///   beta = 1    KL(p ‖ q)
///   otherwise   beta · KL(q ‖ m) + (1 - beta) · KL(p ‖ m), with m = beta · q + (1 - beta) · p
struct DivergenceParams {
  float beta = 1;
  float temperature = 1;
};

class LmHeadOps : public virtual LinearOps, public SamplingOps {
 public:
  Tensor logits(const Tensor& hidden, const LmHead& head) {
    return linear(hidden, {&head.weights, 1}, {.softcap = head.softcap});
  }

  /// `logits`, then `sample`.
  virtual Tensor select_tokens(const Tensor& hidden, const LmHead& head,
                               std::span<const SampleRequest> requests);
  /// The bytes of the head that a pruned argmax leaves unread, for so many greedy requests.
  virtual std::uint64_t pruned_bytes(const LmHead& /*head*/, std::int64_t /*requests*/) const {
    return 0;
  }

  /// A row of `losses` [n, 2] gets -log softmax(row)[target], then 1 if the target is the argmax
  /// and otherwise 0. If `losses` is [n, 4], the softmax's entropy and the mean logit follow.
  /// Unless `weight` is 0, `logits` become the gradient of `weight` times the losses' sum.
  virtual void cross_entropy(const Tensor& logits, const Tensor& targets, const Tensor& losses,
                             float weight);
  /// `logits`, `cross_entropy` and `linear_backward` into `d_hidden`, for a head without a softcap.
  /// If `weight` is 0, there is no backward pass, and `d_hidden` may be absent.
  virtual void head_loss(const Tensor& hidden, const LmHead& head, const Tensor& targets,
                         const Tensor& losses, float weight, const Tensor& d_hidden);
  /// Whether `head_loss` is fused for this head, and so holds at most 2 bytes per logit.
  virtual bool fuses_loss(const LmHead& /*head*/) const { return false; }

  /// A row of `losses` [n, 2] gets the divergence, then the student's entropy. Unless `weight` is
  /// 0, `logits` become the gradient of `weight` times the divergences' sum. `teacher_logits` may
  /// be overwritten.
  virtual void divergence(const Tensor& logits, const Tensor& teacher_logits,
                          const DivergenceParams& params, const Tensor& losses, float weight);
};

}  // namespace kbit
