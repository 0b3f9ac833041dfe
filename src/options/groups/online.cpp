// The options of the methods that train on the model's own completions, under TRL's names.
#include <algorithm>
#include <string>

#include "base/strings.h"
#include "options/groups.h"
#include "options/values.h"

namespace kbit::options {

Group rollout_group(RolloutOptions& o) {
  const Traits all{.methods = "grpo rloo distill"};
  // vLLM writes -1 for no limit.
  const auto top_k = [](const Given& given) { return std::max(0, read_int(given, -1)); };
  Group group{"Sampling, for grpo, rloo and distill", Resume::must_match};
  group.add("max-completion-length", integer(o.max_completion_length, 1),
            "Max tokens in each completion", all);
  group.add("temperature", number(o.temperature),
            "The temperature of sampling, which also divides the logits in the loss", all);
  group.add("top-p", number(o.top_p, 0, 1),
            "Sample from the likeliest tokens that together have this probability", all);
  group.add("top-k", field(Type::integer, "N", o.top_k, top_k),
            "Sample from the N likeliest tokens; 0 keeps all", all);
  group.add("min-p", number(o.min_p, 0, 1),
            "Leave out tokens with less than this fraction of the top probability", all);
  group.add("repetition-penalty", number(o.repetition_penalty),
            "The penalty in sampling for tokens that have occurred; 1 is none", all);
  group.add("steps-per-generation", integer(o.steps_per_generation, 1),
            "Batches to sample at once. A batch counts completions, not prompts",
            {.default_text = "--gradient-accumulation-steps", .methods = all.methods});
  group.add("generation-batch-size", integer(o.generation_batch_size, 1),
            "Completions to sample at once, in place of --steps-per-generation", all);
  group.add("num-iterations", integer(o.num_iterations, 1),
            "How often each completion is trained on", {.methods = "grpo rloo"});
  return group;
}

Group policy_gradient_group(PolicyGradientOptions& o) {
  const Traits both{.methods = "grpo rloo"};
  const Traits grpo{.methods = "grpo"};
  const Traits rloo{.methods = "rloo"};
  // TRL also takes a boolean.
  Value scale = one_of("group|batch|none", o.scale_rewards);
  scale.store = [&o](const Given& given) {
    const std::string word = ascii_lower(given.text);
    const bool is_flag = word == "true" || word == "false";
    o.scale_rewards = !is_flag         ? read_choice(given, "group|batch|none")
                      : word == "true" ? "group"
                                       : "none";
  };
  Group group{"GRPO and RLOO", Resume::must_match};
  group.add("num-generations", integer(o.num_generations, 2), "Completions of each prompt",
            {.default_text = "8 for grpo, 2 for rloo", .methods = both.methods});
  group.add("num-generations-eval", integer(o.num_generations_eval, 1),
            "Completions of each held-out prompt",
            {.default_text = "--num-generations", .methods = both.methods});
  group.add("epsilon", number(o.epsilon), "Clip the probability ratio at 1 - epsilon", both);
  group.add("epsilon-high", number(o.epsilon_high),
            "Clip the probability ratio at 1 + epsilon-high, or under cispo at epsilon-high",
            {.default_text = "--epsilon, or 5 under cispo", .methods = both.methods});
  group.add("mask-truncated-completions", flag(o.mask_truncated_completions),
            "Leave completions that reach --max-completion-length out of the loss", both);
  group.add("scale-rewards", scale, "For grpo, whose standard deviation divides the advantages",
            grpo);
  group.add("multi-objective-aggregation",
            one_of("sum_then_normalize|normalize_then_sum", o.multi_objective_aggregation, "HOW"),
            "For grpo, how several rewards combine: {}", grpo);
  group.add("importance-sampling-level", one_of("token|sequence", o.importance_sampling_level),
            "For grpo, what has a probability ratio; sequence is GSPO", grpo);
  group.add("delta", number(o.delta), "For grpo, an upper bound on the unclipped probability ratio",
            grpo);
  group.add("use-bias-correction-kl", flag(o.use_bias_correction_kl),
            "For grpo, multiply the KL penalty by the probability ratio", grpo);
  group.add("importance-sampling-correction", flag(o.importance_sampling_correction),
            "For grpo, weight each token by the ratio of the trainer's probability to the "
            "sampler's",
            grpo);
  group.add("importance-sampling-clip-max", number(o.importance_sampling_clip_max),
            "For grpo, the greatest weight of --importance-sampling-correction", grpo);
  group.add("normalize-advantages", flag(o.normalize_advantages),
            "For rloo, standardize the advantages over the generation batch", rloo);
  group.add("reward-clip-range", numbers(o.reward_clip_range),
            "For rloo, the least and the greatest reward; others are clamped", rloo);
  return group;
}

}  // namespace kbit::options
