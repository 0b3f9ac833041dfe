// The options of the methods that train on the model's own completions. They have TRL's names and
// defaults.
#pragma once

#include <optional>
#include <string>
#include <vector>

namespace kbit {

/// How GRPO, RLOO and distillation sample. Their batch sizes count completions.
struct RolloutOptions {
  int max_completion_length = 512;
  /// It divides the logits in sampling and in the loss.
  double temperature = 1;
  double top_p = 1;
  /// 0 keeps every token.
  int top_k = 0;
  double min_p = 0;
  double repetition_penalty = 1;
  /// The batches that are sampled at once, as a count or in completions. By default they are those
  /// of one optimizer step.
  std::optional<int> steps_per_generation;
  std::optional<int> generation_batch_size;
  /// How often each completion is trained on.
  int num_iterations = 1;
};

/// The options of GRPO and RLOO.
struct PolicyGradientOptions : RolloutOptions {
  /// The completions of each prompt: by default 8 for GRPO, and 2 for RLOO.
  std::optional<int> num_generations;
  /// The completions of each held-out prompt. The default is `num_generations`.
  std::optional<int> num_generations_eval;
  /// The probability ratio is clipped to [1 - epsilon, 1 + epsilon_high]. The second is by default
  /// the first, and 5 under CISPO.
  double epsilon = 0.2;
  std::optional<double> epsilon_high;
  bool mask_truncated_completions = false;

  // Only GRPO has these.
  /// "group", "batch" or "none".
  std::string scale_rewards = "group";
  /// "sum_then_normalize" or "normalize_then_sum".
  std::string multi_objective_aggregation = "sum_then_normalize";
  /// "token" or "sequence".
  std::string importance_sampling_level = "token";
  /// An upper bound on the unclipped probability ratio.
  std::optional<double> delta;
  bool use_bias_correction_kl = true;
  /// Weights each token by the ratio of the trainer's probability to the sampler's, up to
  /// `importance_sampling_clip_max`. That is TRL's `token_truncate`.
  bool importance_sampling_correction = true;
  double importance_sampling_clip_max = 3;

  // Only RLOO has these.
  bool normalize_advantages = false;
  /// Empty, or the least and the greatest reward.
  std::vector<double> reward_clip_range;
};

}  // namespace kbit
