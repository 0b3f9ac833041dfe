// Supervised fine-tuning (SFT). The loss is the cross-entropy, -Σ log p(token), divided by the
// number of trained tokens in the whole step, so that each has the same weight in any batch.
#pragma once

#include <optional>
#include <span>

#include "train/data/batches.h"
#include "train/objective.h"

namespace kbit::train {

class SftObjective final : public Objective {
 public:
  double loss(std::span<const Sequence> group, std::span<const Outputs> outputs,
              std::span<OutputGradient> gradient) const override;
  Metrics metrics(std::span<const Group> groups,
                  std::span<const GroupOutputs> outputs) const override;
  std::optional<float> constant_gradient() const override { return -1.0F; }
};

Step sft_step(std::span<const Example> examples, std::span<const BatchIndices> batches);

}  // namespace kbit::train
