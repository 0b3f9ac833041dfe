#include "train/online/reward_source.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include <nlohmann/json.hpp>

#include "base/json.h"
#include "base/json_numbers.h"
#include "base/log.h"
#include "train/online/statistics.h"
#include "train/step.h"
#include "train/training_plan.h"

namespace kbit::train {
namespace {

constexpr const char* kRolloutStateFile = "rollout_state.json";
/// After this many groups without signal, the user is warned without waiting for the run's end.
constexpr std::int64_t kSilentGroupsToWarn = 32;

std::vector<double> with_nan_for_none(std::span<const std::optional<double>> rewards) {
  std::vector<double> values;
  values.reserve(rewards.size());
  for (const std::optional<double>& value : rewards) values.push_back(value.value_or(std::nan("")));
  return values;
}

double fraction_of_zeros(std::span<const double> deviations) {
  const auto is_zero = [](double deviation) { return deviation <= 1e-8; };
  return static_cast<double>(std::ranges::count_if(deviations, is_zero)) /
         static_cast<double>(deviations.size());
}

/// Whether the rewards of the group that starts at `first` give a gradient. A KL penalty in the
/// rewards gives advantages even where the functions' own rewards are all equal.
bool group_has_signal(const GenerationBatch& generation, const Rewards& rewards, size_t first) {
  const auto differs = [&](std::span<const double> values) {
    return nan_std(values.subspan(first, generation.group_size)) > 0;
  };
  const auto has_advantage = [](const Rollout& rollout) {
    return !rollout.is_skipped && rollout.sequence.label != 0;
  };
  return std::ranges::any_of(rewards.by_function, differs) &&
         std::ranges::any_of(std::span(generation.rollouts).subspan(first, generation.group_size),
                             has_advantage);
}

std::string no_signal_cure(const TrainOptions& options) {
  return format_message(
      "give a reward that some completions earn and others do not, or raise {}",
      options.mask_truncated_completions
          ? spell_options("--max-completion-length, since truncated completions are masked")
          : spell_options("--num-generations or --temperature"));
}

}  // namespace

RewardedRolloutSource::RewardedRolloutSource(const TrainOptions& options,
                                             const MethodContext& context, const Settings& settings,
                                             const PolicyGradientMethod& method,
                                             const RewardSet& functions)
    : RolloutSource(options, context, settings),
      options_(options),
      method_(method),
      functions_(functions) {}

void RewardedRolloutSource::save(const fs::path& checkpoint, std::int64_t steps) const {
  RolloutSource::save(checkpoint, steps);
  write_json_file(checkpoint / kRolloutStateFile, {{"has_signal", has_signal_}});
}

void RewardedRolloutSource::restore(const fs::path& checkpoint, std::int64_t steps) {
  RolloutSource::restore(checkpoint, steps);
  has_signal_ =
      read_json_object(checkpoint / kRolloutStateFile).value("has_signal", Json()) == true;
}

void RewardedRolloutSource::finish() {
  functions_.finish();
  if (has_signal_) return;
  log::warning("no group had any signal, so the rewards taught the adapter nothing; {}",
               no_signal_cure(options_));
}

void RewardedRolloutSource::label(GenerationBatch& generation) {
  const Rewards rewards = reward(generation);
  for (Rollout& rollout : generation.rollouts) {
    rollout.is_masked = options_.mask_truncated_completions && rollout.is_truncated;
    rollout.is_skipped = rollout.is_masked;
  }
  const bool has_kl = method_.needs_reference();
  const bool has_kl_in_rewards = has_kl && method_.penalizes_rewards();
  if (has_kl) score(generation, context().reference, &Sequence::reference);
  if (has_kl_in_rewards) score(generation, context().policy.get(), &Sequence::old);

  const Advantages advantages = method_.advantages(generation, rewards);
  generation.metrics.push_back({"frac_reward_zero_std", fraction_of_zeros(advantages.deviations)});
  for (size_t i = 0; i < generation.rollouts.size(); ++i) {
    Rollout& rollout = generation.rollouts[i];
    const double advantage = advantages.values[i];
    rollout.sequence.label = std::isnan(advantage) ? 0 : static_cast<float>(advantage);
    if (rollout.sequence.label == 0 && (!has_kl || has_kl_in_rewards)) rollout.is_skipped = true;
    // On-policy, the probability ratio is exactly 1, even under dropout.
    if (!generation.is_reused) rollout.sequence.old.clear();
  }
  if (generation.is_reused && !has_kl_in_rewards)
    score(generation, context().policy.get(), &Sequence::old);
  if (!generation.is_held_out) report(generation, rewards);
}

GroupBatch RewardedRolloutSource::batch_of(std::span<const RolloutSlice> slices) const {
  GroupBatch batch{.divisor = 0};
  for (const RolloutSlice& slice : slices) {
    const std::vector<double> weights = method_.loss_weights(slice);
    size_t next = 0;
    for (Group& group : groups_of(slice.rollouts)) {
      for (Sequence& sequence : group) {
        while (slice.rollouts[next].is_skipped) ++next;
        sequence.weight = weights[next++];
      }
      batch.groups.push_back(std::move(group));
    }
    batch.divisor += static_cast<double>(slice.batches);
  }
  return batch;
}

Rewards RewardedRolloutSource::reward(GenerationBatch& generation) const {
  const BatchPlan& batches = context().plan.batches;
  RewardBatch batch{.global_step = generation.step,
                    .max_steps = batches.steps(),
                    .epoch = batches.epoch_after(generation.step)};
  for (const Rollout& rollout : generation.rollouts) {
    const PromptRow& row = generation.data->prompts[rollout.row];
    const std::span<const TokenId> ids = rollout.completion();
    batch.inputs.push_back({.prompt_json = dump_json(row.prompt),
                            .columns_json = dump_json(row.columns),
                            .completion = completion_text(rollout),
                            .completion_ids = {ids.begin(), ids.end()},
                            .is_truncated = rollout.is_truncated});
  }
  RewardTable table = functions_.score(batch);

  Rewards rewards{.weights = functions_.weights(),
                  .totals = with_nan_for_none(table.totals),
                  .extras = std::move(table.extras)};
  Metrics& metrics = generation.metrics;
  metrics.push_back({"reward", nan_mean(rewards.totals)});
  metrics.push_back({"reward_std", nan_std(rewards.totals)});
  const std::vector<std::string> names = functions_.names();
  for (size_t i = 0; i < names.size(); ++i) {
    const auto& own = rewards.by_function.emplace_back(with_nan_for_none(table.rewards[i]));
    metrics.push_back({"rewards/" + names[i] + "/mean", nan_mean(own)});
    metrics.push_back({"rewards/" + names[i] + "/std", nan_std(own)});
  }
  for (const auto& [name, value] : table.metrics) metrics.push_back({name, value});
  return rewards;
}

void RewardedRolloutSource::score(GenerationBatch& generation, const Adapter* adapter,
                                  std::vector<float> Sequence::* field) const {
  auto next = generation.rollouts.begin();
  for (GroupOutputs& group :
       score_groups(context().runner, adapter, groups_of(generation.rollouts),
                    {.temperature = static_cast<float>(options_.temperature)})) {
    for (Outputs& outputs : group) {
      while (next->is_skipped) ++next;
      (next++)->sequence.*field = std::move(outputs.values);
    }
  }
}

void RewardedRolloutSource::report(const GenerationBatch& generation, const Rewards& rewards) {
  const std::span<const Rollout> rollouts = generation.rollouts;
  const size_t size = generation.group_size;
  size_t first = 0;
  while (first < rollouts.size() && !group_has_signal(generation, rewards, first)) first += size;
  has_signal_ = has_signal_ || first < rollouts.size();
  first %= rollouts.size();

  std::vector<ShownRollout> group;
  for (size_t i = first; i < first + size; ++i) {
    ShownRollout& own = group.emplace_back(shown(rollouts[i]));
    if (!std::isnan(rewards.totals[i])) own.reward = rewards.totals[i];
    for (const auto& [name, texts] : rewards.extras)
      own.completion += fmt::format(" [{}: {}]", name, texts[i]);
  }
  context().reporter.rollouts(group);

  const std::int64_t before = silent_groups_;
  if (!has_signal_) silent_groups_ += std::ssize(rollouts) / generation.group_size;
  if (before < kSilentGroupsToWarn && silent_groups_ >= kSilentGroupsToWarn) {
    log::warning(
        "none of {} groups so far had any signal: no completion that is trained on got a reward "
        "other than its group's; {}",
        silent_groups_, no_signal_cure(options_));
  }
}

}  // namespace kbit::train
