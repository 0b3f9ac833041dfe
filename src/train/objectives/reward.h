// Reward modeling, as TRL's RewardTrainer does it. With c and r the scores of the chosen and the
// rejected sequence, and m the row's margin, a pair's loss is that of the Bradley-Terry model
// (Ouyang et al. 2022, arXiv:2203.02155), with a penalty that centers the scores (Eisenstein et al.
// 2023, arXiv:2312.09244):
//
//   -log σ(c - r - m) + center_rewards_coefficient · (c + r)²
#pragma once

#include <span>

#include "train/objective.h"

namespace kbit::train {

/// A group is the chosen and then the rejected sequence. The chosen one's label is the margin.
class RewardObjective final : public Objective {
 public:
  explicit RewardObjective(double centering) : centering_(centering) {}

  OutputSpec outputs() const override { return {.kind = OutputKind::score_logits}; }
  double loss(std::span<const Sequence> group, std::span<const Outputs> outputs,
              std::span<OutputGradient> gradient) const override;
  Metrics metrics(std::span<const Group> groups,
                  std::span<const GroupOutputs> outputs) const override;

 private:
  double centering_;
};

}  // namespace kbit::train
