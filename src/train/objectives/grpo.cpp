// Group Relative Policy Optimization (Shao et al., 2024), as TRL's GRPOTrainer computes it. With ℓ
// a token's log-probability, ρ = exp(ℓ - ℓ_old) and d = ℓ_ref - ℓ:
//
//   A = (R - the group's mean) / (the group's standard deviation + 1e-4)
//   loss of a token = -min(ρ·A, clip(ρ, 1 - ε, 1 + ε_high)·A) · w + β·(e^d - d - 1)·ρ
//
// w = min(exp(ℓ_old - ℓ_sampler), 3) is truncated importance sampling, which corrects for the
// sampler's rounding. The loss types differ in how they average over tokens:
//
//   dapo      over the generation batch (Yu et al., 2025)
//   grpo      over each completion, and then over completions
//   bnpo      over each per-device batch
//   dr_grpo   as if every completion had the maximum length (Liu et al., 2025)
//   cispo     as dapo, with -sg(min(ρ, ε_high))·A·ℓ·w as the first term (MiniMax, 2025)
//
// GSPO (Zheng et al., 2025) takes ρ in the first term from the completion's mean of ℓ - ℓ_old.
#include <algorithm>
#include <cmath>
#include <numeric>

#include <fmt/ranges.h>

#include "base/error.h"
#include "train/online/policy_gradient.h"
#include "train/online/statistics.h"

namespace kbit::train {
namespace {

enum class GrpoLoss { dapo, grpo, bnpo, dr_grpo, cispo };

GrpoLoss grpo_loss_of(const std::vector<std::string>& names) {
  const std::string name = fmt::format("{}", fmt::join(names, " "));
  if (name == "dapo") return GrpoLoss::dapo;
  if (name == "grpo") return GrpoLoss::grpo;
  if (name == "bnpo") return GrpoLoss::bnpo;
  if (name == "dr_grpo") return GrpoLoss::dr_grpo;
  if (name == "cispo") return GrpoLoss::cispo;
  throw error("GRPO has no --loss-type '{}' in kbit", name)
      .cure("use one of dapo, grpo, bnpo, dr_grpo and cispo");
}

void require_grpo_choice(std::string_view option, const std::string& value,
                         const std::vector<std::string_view>& choices) {
  if (std::ranges::count(choices, value) == 0)
    throw error("{} is '{}'", option, value).cure("use {}", fmt::join(choices, " or "));
}

class GrpoObjective final : public Objective {
 public:
  GrpoObjective(const TrainOptions& options, GrpoLoss type)
      : options_(options),
        beta_(options.beta.value_or(0)),
        is_cispo_(type == GrpoLoss::cispo),
        is_sequence_level_(options.importance_sampling_level == "sequence"),
        range_(options) {}

  OutputSpec outputs() const override {
    return {.temperature = static_cast<float>(options_.temperature), .has_statistics = true};
  }
  bool is_separable() const override { return true; }

  double loss(std::span<const Sequence> group, std::span<const Outputs> outputs,
              std::span<OutputGradient> gradient) const override {
    double total = 0;
    for (size_t i = 0; i < group.size(); ++i)
      total += group[i].weight * sequence_loss(group[i], outputs[i], gradient[i]);
    return total;
  }

  Metrics metrics(std::span<const Group> groups,
                  std::span<const GroupOutputs> outputs) const override {
    SurrogateMetrics shared;
    std::vector<double> divergences;
    std::vector<double> raw_weights;
    for (size_t g = 0; g < groups.size(); ++g) {
      for (size_t i = 0; i < groups[g].size(); ++i) {
        const Sequence& sequence = groups[g][i];
        const Outputs& own = outputs[g][i];
        shared.add(sequence, own, surrogates(sequence, own));
        for (size_t t = 0; t < own.values.size(); ++t) {
          if (beta_ != 0) divergences.push_back(kl_term(sequence, own, t).loss);
          raw_weights.push_back(sampler_ratio(sequence, own, t));
        }
      }
    }
    Metrics all = shared.token_metrics();
    if (beta_ != 0) all.insert(all.begin(), {"kl", nan_mean(divergences)});
    for (const Metric& metric : shared.clip_ratios()) {
      if (!is_cispo_) all.push_back(metric);
      if (is_cispo_ && metric.name == "clip_ratio/high_mean")
        all.push_back({"cispo_clip_ratio", metric.value});
    }
    if (options_.importance_sampling_correction) add_correction_metrics(all, raw_weights);
    return all;
  }

 private:
  /// Returns the sum over the tokens, and writes its gradient times the sequence's weight.
  double sequence_loss(const Sequence& sequence, const Outputs& outputs,
                       OutputGradient& gradient) const {
    const std::vector<Surrogate> terms = surrogates(sequence, outputs);
    const size_t count = outputs.values.size();
    std::vector<double> weights(count, 1);
    for (size_t t = 0; t < count && options_.importance_sampling_correction; ++t) {
      weights[t] =
          std::min(sampler_ratio(sequence, outputs, t), options_.importance_sampling_clip_max);
    }
    // Every token moves the ratio of a sequence alike, and so the terms of all its tokens.
    const bool shares_slope = is_sequence_level_ && !is_cispo_;
    const double mean_weight = nan_mean(weights);
    double total = 0;
    for (size_t t = 0; t < count; ++t) {
      const Surrogate& term = terms[is_sequence_level_ ? 0 : t];
      const Surrogate kl = beta_ != 0 ? kl_term(sequence, outputs, t) : Surrogate();
      total +=
          (is_cispo_ ? term.slope * outputs.values[t] : term.loss) * weights[t] + beta_ * kl.loss;
      const double slope = term.slope * (shares_slope ? mean_weight : weights[t]);
      gradient[t] = static_cast<float>(sequence.weight * (slope + beta_ * kl.slope));
    }
    return total;
  }

  /// Returns the first term of each token, or of the sequence. Under CISPO it has no `loss`, which
  /// is the slope times ℓ.
  std::vector<Surrogate> surrogates(const Sequence& sequence, const Outputs& outputs) const {
    const std::span<const float> old = old_logprobs(sequence, outputs);
    std::vector<double> log_ratios(old.size());
    std::ranges::transform(outputs.values, old, log_ratios.begin(), std::minus<double>());
    if (is_sequence_level_) log_ratios = {nan_mean(log_ratios)};

    const double advantage = sequence.label;
    const double cispo_cap = options_.epsilon_high.value_or(5);
    std::vector<Surrogate> terms;
    terms.reserve(log_ratios.size());
    for (const double log_ratio : log_ratios) {
      const double ratio = std::exp(log_ratio);
      terms.push_back(is_cispo_ ? Surrogate{.slope = -std::min(ratio, cispo_cap) * advantage,
                                            .is_high_clipped = ratio > cispo_cap && advantage > 0}
                                : clipped_surrogate(ratio, advantage, range_));
    }
    return terms;
  }

  /// Returns the estimate of a token's KL divergence, and its derivative by ℓ.
  Surrogate kl_term(const Sequence& sequence, const Outputs& outputs, size_t t) const {
    const double logprob = outputs.values[t];
    const double gap = sequence.reference[t] - logprob;
    const double estimate = std::expm1(gap) - gap;
    if (!options_.use_bias_correction_kl) return {estimate, -std::expm1(gap)};
    const double ratio = std::exp(logprob - old_logprobs(sequence, outputs)[t]);
    return {estimate * ratio, -gap * ratio};
  }

  static double sampler_ratio(const Sequence& sequence, const Outputs& outputs, size_t t) {
    return std::exp(double{old_logprobs(sequence, outputs)[t]} - sequence.sampler[t]);
  }

  void add_correction_metrics(Metrics& all, std::vector<double>& weights) const {
    add_spread(all, "sampling/raw_importance_sampling_ratio/{}", weights);
    double truncated = 0;
    for (double& weight : weights) {
      if (weight <= options_.importance_sampling_clip_max) continue;
      weight = options_.importance_sampling_clip_max;
      ++truncated;
    }
    add_spread(all, "sampling/importance_sampling_ratio/{}", weights);
    all.push_back({"sampling/frac_modified_importance_sampling_ratio",
                   truncated / static_cast<double>(weights.size())});
  }

  const TrainOptions& options_;
  double beta_;
  bool is_cispo_;
  bool is_sequence_level_;
  ClipRange range_;
};

/// Standardizes each function within its groups, and then their weighted sum over the batch (GDPO).
Advantages normalize_then_sum(const Rewards& rewards, size_t group_size) {
  // A completion without any reward stays NaN.
  std::vector<double> sums = rewards.totals;
  for (double& sum : sums) sum *= 0;
  for (size_t f = 0; f < rewards.by_function.size(); ++f) {
    std::vector<double> own = rewards.by_function[f];
    for (const std::span<double> group : groups_in(own, group_size)) standardize(group);
    for (size_t i = 0; i < own.size(); ++i) {
      if (!std::isnan(own[i])) sums[i] += rewards.weights[f] * own[i];
    }
  }
  const double deviation = nan_std(sums);
  standardize(sums);
  return {sums, {deviation}};
}

/// Gives each token of a per-device batch the same weight. As in TRL, a step's completions go into
/// its batches in the order of their lengths.
std::vector<double> bnpo_weights(const RolloutSlice& slice) {
  const auto tokens_of = [&](size_t i) { return slice.rollouts[i].loss_tokens(); };
  std::vector<size_t> order(slice.rollouts.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, tokens_of);
  std::vector<double> weights(order.size());
  const size_t size = order.size() / slice.batches;
  for (size_t first = 0; first < order.size(); first += size) {
    const std::span<const size_t> batch = std::span(order).subspan(first, size);
    std::int64_t tokens = 0;
    for (const size_t i : batch) tokens += tokens_of(i);
    for (const size_t i : batch) weights[i] = 1 / std::max<double>(1, tokens);
  }
  return weights;
}

class Grpo final : public PolicyGradientMethod {
 public:
  explicit Grpo(const TrainOptions& given)
      : PolicyGradientMethod(given, 8), type_(grpo_loss_of(given.loss_type)) {
    require_grpo_choice(spell_options("--scale-rewards"), given.scale_rewards,
                        {"group", "batch", "none"});
    require_grpo_choice(spell_options("--multi-objective-aggregation"),
                        given.multi_objective_aggregation,
                        {"sum_then_normalize", "normalize_then_sum"});
    require_grpo_choice(spell_options("--importance-sampling-level"),
                        given.importance_sampling_level, {"token", "sequence"});
  }

  std::unique_ptr<Objective> objective() const override {
    return std::make_unique<GrpoObjective>(options(), type_);
  }

  bool penalizes_rewards() const override { return false; }

  Advantages advantages(GenerationBatch& generation, const Rewards& rewards) const override {
    if (options().multi_objective_aggregation == "normalize_then_sum")
      return normalize_then_sum(rewards, generation.group_size);
    const std::string& scale = options().scale_rewards;
    const double batch_deviation = nan_std(rewards.totals);
    Advantages result{.values = rewards.totals};
    for (const std::span<double> group : groups_in(result.values, generation.group_size)) {
      const double group_deviation = group.size() > 1 ? nan_std(group) : 0;
      result.deviations.push_back(scale == "batch" ? batch_deviation : group_deviation);
      center(group);
      if (scale != "none") divide_by_deviation(group, result.deviations.back());
    }
    return result;
  }

  std::vector<double> loss_weights(const RolloutSlice& slice) const override {
    if (type_ == GrpoLoss::bnpo) return bnpo_weights(slice);
    std::int64_t all_tokens = 0;
    for (const Rollout& rollout : slice.generation.rollouts) all_tokens += rollout.loss_tokens();
    const std::int64_t batch_size = std::ssize(slice.rollouts) / slice.batches;
    std::vector<double> weights;
    weights.reserve(slice.rollouts.size());
    for (const Rollout& rollout : slice.rollouts) {
      if (type_ == GrpoLoss::grpo) {
        weights.push_back(1 / std::max<double>(1, batch_size * rollout.loss_tokens()));
      } else if (type_ == GrpoLoss::dr_grpo) {
        weights.push_back(1 / static_cast<double>(batch_size * options().max_completion_length));
      } else {
        weights.push_back(static_cast<double>(slice.generation.batches) /
                          std::max<double>(1, all_tokens));
      }
    }
    return weights;
  }

 private:
  GrpoLoss type_;
};

}  // namespace

MethodInfo grpo_method() {
  return {.name = "grpo",
          .learning_rate = 1e-5,
          .max_length = kWholeRows,
          .beta = 0,
          .loss_type = "dapo",
          .make = make_method<Grpo>};
}

}  // namespace kbit::train
