#pragma once

#include <string>
#include <vector>

namespace kbit {

/// What a classifier or a reward model makes of one text or conversation.
struct Classification {
  /// One for each of `ModelInfo::labels`. A reward model has a single logit, which is its score.
  std::vector<float> logits;
  /// The softmax of the logits, or their sigmoids if several labels may apply. Empty for a
  /// regression, such as a reward model.
  std::vector<float> probabilities;
  /// The label with the highest probability. Empty for a regression.
  std::string label;
};

}  // namespace kbit
