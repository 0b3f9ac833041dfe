// The training method, and the options that several methods share. They have TRL's names and
// defaults. An option that the chosen method does not have is an error.
#pragma once

#include <optional>
#include <string>
#include <vector>

namespace kbit {

struct MethodOptions {
  /// "sft", "dpo", "kto", "grpo", "rloo", "distill", "classify" or "reward". Empty means "sft",
  /// except that preference pairs are then an error.
  std::string method;

  /// The strength of the KL penalty: by default 0.1 for DPO and KTO, 0 for GRPO and 0.05 for RLOO.
  /// In distillation it goes from the forward KL divergence at 0 to the reverse one at 1, the
  /// default.
  std::optional<double> beta;
  /// Empty means the method's default. DPO takes several, and adds them with `loss_weights`.
  std::vector<std::string> loss_type;
  std::vector<double> loss_weights;
  /// Turns LoRA's dropout off. That is the default for DPO, KTO and reward models.
  std::optional<bool> disable_dropout;

  /// For DPO's robust loss, the probability that a preference is flipped.
  double label_smoothing = 0;
  /// KTO's weights of the two classes.
  double desirable_weight = 1;
  double undesirable_weight = 1;

  /// The teacher in distillation, and its branch, tag or commit on the hub.
  std::string teacher_model_name_or_path;
  std::string teacher_model_revision;
  /// The format of its weights, as in `quant`. Empty means as they are stored.
  std::string teacher_quant;
  /// For reward models, the weight of a penalty that keeps the mean reward near 0.
  std::optional<double> center_rewards_coefficient;
};

}  // namespace kbit
