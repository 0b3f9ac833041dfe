#include "train/online/rollout_method.h"

#include <algorithm>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/log.h"
#include "train/estimate.h"
#include "train/training_plan.h"

namespace kbit::train {
namespace {

void check_sampling_options(const TrainOptions& options) {
  // The logits are divided by the temperature in float32.
  constexpr double kLeast = 1e-3;
  if (!(options.temperature >= kLeast)) {
    throw error("--temperature is {}, but training needs completions that are drawn at random",
                options.temperature)
        .cure("give {} or more; 1 is usual", kLeast);
  }
  if (!(options.top_p > 0 && options.top_p <= 1))
    throw error("--top-p is {}", options.top_p).cure("give a number above 0, up to 1");
  if (!(options.min_p >= 0 && options.min_p <= 1))
    throw error("--min-p is {}", options.min_p).cure("give a number from 0 to 1");
  if (!(options.repetition_penalty >= kLeast)) {
    throw error("--repetition-penalty is {}", options.repetition_penalty)
        .cure("give {} or more; 1 is no penalty", kLeast);
  }
  if (options.max_completion_length < 1) {
    throw error("--max-completion-length is {}", options.max_completion_length)
        .cure("set it to 1 or more");
  }
}

}  // namespace

RolloutMethod::RolloutMethod(const TrainOptions& options, int group_size, int held_out_group_size)
    : Method(options), settings_{GenerationShape(options, group_size), held_out_group_size, {}} {
  check_sampling_options(options);
}

void RolloutMethod::choose_rows(const OpenedModel& /*opened*/, DataOptions& rows) const {
  rows.kind = RowKind::prompts;
}

void RolloutMethod::accept_data(OpenedModel& opened, const TrainingData& data) {
  for (const Dataset* part : {&data.train, &data.held_out}) {
    for (const Example& prompt : part->examples)
      longest_prompt_ = std::max(longest_prompt_, static_cast<int>(prompt.ids.size()));
  }
  const int positions = opened.architecture.spec.max_positions;
  const std::int64_t context = std::int64_t{longest_prompt_} + options().max_completion_length;
  if (context > positions) {
    log::warning(
        "the longest prompt has {} tokens and the model's context {}, so its completions end after "
        "{}, before --max-completion-length",
        longest_prompt_, positions, positions - longest_prompt_);
  }
  const GenerationShape& shape = settings_.shape;
  const std::int64_t completions = std::max(
      shape.completions(), std::ssize(data.held_out.examples) * settings_.held_out_group_size);
  const std::int64_t sequences = divide_up(completions, std::max(1, opened.data_parallel_size));
  // A step may end one generation batch and begin another, and resuming takes one more snapshot.
  const int snapshots = shape.cycle() % shape.accumulation == 0 ? 2 : 3;
  settings_.needs = {.context = static_cast<int>(std::min<std::int64_t>(context, positions)),
                     .sequences = static_cast<int>(std::min<std::int64_t>(sequences, 1 << 16)),
                     .group_size = static_cast<int>(shape.group_size),
                     .policy_snapshots = shape.is_reused() ? snapshots : 0};
  is_gpu_ = opened.backend->capabilities().needs_large_batches;
}

BatchPlan RolloutMethod::plan_batches(const Dataset& data, const BatchOptions& batches) const {
  return RolloutSchedule(options(), settings_.shape, std::ssize(data.examples))
      .plan_batches(batches);
}

void RolloutMethod::add_needs(const OpenedModel& opened, const TrainingPlan& plan,
                              MemoryNeeds& needs) const {
  const GenerationShape& shape = settings_.shape;
  const std::int64_t longest = settings_.needs.context;
  const std::int64_t completion = longest - longest_prompt_;
  const std::int64_t step_rows = shape.batch_size * shape.accumulation;
  // Most completions are far shorter than the limit, so micro-batches are sized for speed and not
  // for a whole batch: large enough to keep the device busy, and to share a long prompt.
  const std::int64_t busy = is_gpu_ ? 4096 : 1024;
  const std::int64_t replica_tokens =
      divide_up(step_rows, std::max(1, opened.data_parallel_size)) * longest;
  const std::int64_t sharing =
      longest_prompt_ + std::min(shape.group_size * completion, 2L * longest_prompt_ + completion);
  needs.longest_row = static_cast<int>(longest);
  needs.tokens = static_cast<int>(std::max({longest, std::min(busy, replica_tokens), sharing}));
  needs.rows = static_cast<int>(std::min<std::int64_t>(step_rows, needs.tokens));
  needs.shares_prompts = shape.group_size > 1;
  needs.rollouts = settings_.needs;

  // A token has its id, three log-probabilities that a step copies, and its outputs.
  constexpr std::int64_t kBytesPerToken = 56;
  const std::int64_t rollouts =
      shape.completions() + step_rows +
      std::ssize(plan.data.held_out.examples) * settings_.held_out_group_size;
  needs.data += rollouts * (longest_prompt_ * sizeof(TokenId) + completion * kBytesPerToken);
}

void RolloutMethod::add_settings(Settings& settings) const {
  if (options().shuffle_dataset == false) settings.emplace_back("shuffle_dataset", "false");
  // It ends completions, and so is in no digest of the prompts.
  if (!options().eos_token.empty()) settings.emplace_back("eos_token", options().eos_token);
}

double RolloutMethod::estimate_seconds(const TrainingPlan& plan, const PassCosts& costs) const {
  log::info("note: the time is for completions that all reach --max-completion-length");
  const Dataset& data = plan.data.train;
  const double prompt =
      static_cast<double>(data.tokens()) / static_cast<double>(data.examples.size());
  const double length = std::min<double>(options().max_completion_length,
                                         static_cast<double>(settings_.needs.context) - prompt);
  const double prompt_pass = prompt * (costs.layers + costs.attention * prompt / 2);
  const double token_pass = costs.layers + costs.outputs + costs.attention * (prompt + length / 2);
  // Reading the weights makes a decode step cost as much as this many more rows would.
  const double idle_rows = is_gpu_ ? 100 : 12;
  const auto pass = [&](double completions, double group_size) {
    return completions / group_size * prompt_pass + completions * length * token_pass;
  };
  const double passes = 1 + scoring_passes(costs);
  const auto sampling = [&](double completions, double group_size) {
    return passes * pass(completions, group_size) + idle_rows * length * token_pass;
  };

  const GenerationShape& shape = settings_.shape;
  const auto size = static_cast<double>(shape.completions());
  const auto group = static_cast<double>(shape.group_size);
  const double generations = static_cast<double>(plan.batches.steps() * shape.accumulation) /
                             static_cast<double>(shape.cycle());
  const double training =
      static_cast<double>(shape.iterations) * (2 + costs.checkpointed) * pass(size, group);
  const auto held_out_group = static_cast<double>(settings_.held_out_group_size);
  const double held_out = held_out_group * static_cast<double>(plan.data.held_out.examples.size());
  return generations * (sampling(size, group) + training) +
         static_cast<double>(plan.intervals.evaluations()) *
             (sampling(held_out, held_out_group) + pass(held_out, held_out_group));
}

std::unique_ptr<BatchSource> RolloutMethod::batch_source(const MethodContext& context) {
  return std::make_unique<RolloutSource>(options(), context, settings_);
}

}  // namespace kbit::train
