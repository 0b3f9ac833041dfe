#include "train/online/policy_gradient.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <utility>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "train/online/reward_source.h"

namespace kbit::train {

PolicyGradientMethod::PolicyGradientMethod(const TrainOptions& options, int default_group_size)
    : RolloutMethod(options, options.num_generations.value_or(default_group_size),
                    options.num_generations_eval.value_or(
                        options.num_generations.value_or(default_group_size))),
      reward_models_(options),
      rewards_(reward_models_.reward_set(options)) {
  if (source_settings().shape.group_size < 2) {
    throw error(
        "--num-generations is 1, but a completion is judged against the others of its group")
        .cure("set it to 2 or more");
  }
  if (const std::int64_t size = source_settings().held_out_group_size; size < 1)
    throw error("--num-generations-eval is {}", size).cure("set it to 1 or more");
}

void PolicyGradientMethod::accept_data(OpenedModel& opened, const TrainingData& data) {
  RolloutMethod::accept_data(opened, data);
  for (const Dataset* part : {&data.train, &data.held_out}) {
    std::set<std::string> columns;
    for (const PromptRow& row : part->prompts) {
      for (const auto& column : row.columns.items()) columns.insert(column.key());
    }
    if (!part->prompts.empty())
      rewards_.require_columns(std::vector(columns.begin(), columns.end()));
  }
  reward_models_.open(opened, data.train, source_settings().needs.context);
}

void PolicyGradientMethod::add_needs(const OpenedModel& opened, const TrainingPlan& plan,
                                     MemoryNeeds& needs) const {
  RolloutMethod::add_needs(opened, plan, needs);
  needs.reward_models = reward_models_.bytes(opened);
}

void PolicyGradientMethod::add_settings(Settings& settings) const {
  RolloutMethod::add_settings(settings);
  settings.emplace_back("rewards", rewards_.fingerprint());
  if (std::string digest = reward_models_.digest(); !digest.empty())
    settings.emplace_back("reward_models", std::move(digest));
}

std::unique_ptr<BatchSource> PolicyGradientMethod::batch_source(const MethodContext& context) {
  reward_models_.load(context.opened);
  return std::make_unique<RewardedRolloutSource>(options(), context, source_settings(), *this,
                                                 rewards_);
}

double PolicyGradientMethod::scoring_passes(const PassCosts& /*policy*/) const {
  const bool scores_old =
      source_settings().shape.is_reused() || (needs_reference() && penalizes_rewards());
  return (scores_old ? 1 : 0) + (needs_reference() ? 1 : 0);
}

ClipRange::ClipRange(const TrainOptions& options)
    : low(1 - options.epsilon),
      high(1 + options.epsilon_high.value_or(options.epsilon)),
      cap(options.delta.value_or(HUGE_VAL)) {}

Surrogate clipped_surrogate(double ratio, double advantage, const ClipRange& range) {
  if (advantage == 0) return {};
  const double capped = std::min(ratio, range.cap);
  const double unclipped = capped * advantage;
  const double clipped = std::clamp(ratio, range.low, range.high) * advantage;
  const bool follows_ratio =
      unclipped <= clipped ? ratio <= range.cap : ratio >= range.low && ratio <= range.high;
  const bool is_low_clipped = capped < range.low && advantage < 0;
  const bool is_high_clipped = capped > range.high && advantage > 0;
  return {.loss = -std::min(unclipped, clipped),
          .slope = follows_ratio ? -ratio * advantage : 0,
          .is_low_clipped = is_low_clipped,
          .is_high_clipped = is_high_clipped};
}

void SurrogateMetrics::add(const Sequence& sequence, const Outputs& outputs,
                           std::span<const Surrogate> terms) {
  const std::span<const float> old = old_logprobs(sequence, outputs);
  for (size_t i = 0; i < old.size(); ++i) {
    const double difference = std::abs(old[i] - sequence.sampler[i]);
    ++tokens_;
    entropy_ += outputs.statistics[i].entropy;
    difference_ += difference;
    largest_difference_ = std::max(largest_difference_, difference);
  }
  const auto count = static_cast<double>(terms.size());
  const auto low = static_cast<double>(std::ranges::count(terms, true, &Surrogate::is_low_clipped));
  const auto high =
      static_cast<double>(std::ranges::count(terms, true, &Surrogate::is_high_clipped));
  terms_ += count;
  low_ += low;
  high_ += high;
  least_low_ = std::min(least_low_, low / count);
  most_high_ = std::max(most_high_, high / count);
}

Metrics SurrogateMetrics::token_metrics() const {
  return {{"entropy", entropy_ / tokens_},
          {"sampling/sampling_logp_difference/mean", difference_ / tokens_},
          {"sampling/sampling_logp_difference/max", largest_difference_}};
}

Metrics SurrogateMetrics::clip_ratios() const {
  return {{"clip_ratio/low_mean", low_ / terms_},
          {"clip_ratio/low_min", least_low_},
          {"clip_ratio/high_mean", high_ / terms_},
          {"clip_ratio/high_max", most_high_},
          {"clip_ratio/region_mean", (low_ + high_) / terms_}};
}

}  // namespace kbit::train
