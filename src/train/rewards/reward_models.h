// Reward models as the reward functions of GRPO and RLOO. As in TRL, each one reads the prompt and
// the completion with its own tokenizer and chat template.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "kbit/reward.h"
#include "runtime/opened_model.h"
#include "train/data/dataset.h"
#include "train/rewards/reward_set.h"

namespace kbit::train {

/// The models that a run's options name. They run whole on the policy's device, which is that of
/// rank 0, and stay as they are stored. Call the functions in the order of their declarations.
class RewardModels {
 public:
  /// This opens nothing yet.
  explicit RewardModels(const RewardOptions& options);

  /// Makes the set of all rewards of `options`. The models in it work once `load` has been called.
  RewardSet reward_set(RewardOptions options) const;
  /// Reads their configs and tokenizers, and throws an Error if one cannot score these `prompts`.
  /// `context` is the longest prompt with its completion, in the policy's tokens.
  void open(const OpenedModel& policy, const Dataset& prompts, int context);
  /// Returns the memory of their weights, KV caches and forward passes.
  std::uint64_t bytes(const OpenedModel& policy) const;
  /// Returns a hash of the models for the resume check, which is empty if there are none.
  std::string digest() const;
  void load(const OpenedModel& policy);

 private:
  class Scorer;

  std::vector<std::shared_ptr<Scorer>> scorers_;
};

}  // namespace kbit::train
