// Sequence classification, as transformers' `...ForSequenceClassification` trains it. With z the
// score head's logits for a row, its loss is the cross-entropy -log softmax(z)[label].
#pragma once

#include <span>

#include "train/objective.h"

namespace kbit::train {

/// A group is one sequence, whose label is its class.
class ClassifyObjective final : public Objective {
 public:
  OutputSpec outputs() const override { return {.kind = OutputKind::score_logits}; }
  double loss(std::span<const Sequence> group, std::span<const Outputs> outputs,
              std::span<OutputGradient> gradient) const override;
  /// Returns `accuracy`, and the macro F1 score as `f1`.
  Metrics metrics(std::span<const Group> groups,
                  std::span<const GroupOutputs> outputs) const override;
};

}  // namespace kbit::train
