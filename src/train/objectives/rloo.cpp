// REINFORCE Leave-One-Out (Ahmadian et al., 2024), as TRL's RLOOTrainer computes it. With ℓ the sum
// of a completion's token log-probabilities, and ρ = exp(ℓ - ℓ_old):
//
//   R = clip(reward) - β·(ℓ_old - ℓ_ref)
//   A = R - the mean R of the group's other completions
//   loss = the mean over completions of -min(ρ·A, clip(ρ, 1 - ε, 1 + ε_high)·A)
#include <algorithm>
#include <cmath>
#include <numeric>

#include <fmt/ranges.h>

#include "base/error.h"
#include "train/online/policy_gradient.h"
#include "train/online/statistics.h"

namespace kbit::train {
namespace {

double sum_of_differences(std::span<const float> first, std::span<const float> second) {
  return std::inner_product(first.begin(), first.end(), second.begin(), 0.0, std::plus<double>(),
                            std::minus<double>());
}

class RlooObjective final : public Objective {
 public:
  explicit RlooObjective(const TrainOptions& options)
      : temperature_(static_cast<float>(options.temperature)), range_(options) {}

  OutputSpec outputs() const override {
    return {.temperature = temperature_, .has_statistics = true};
  }
  bool is_separable() const override { return true; }

  double loss(std::span<const Sequence> group, std::span<const Outputs> outputs,
              std::span<OutputGradient> gradient) const override {
    double total = 0;
    for (size_t i = 0; i < group.size(); ++i) {
      const Surrogate term = surrogate(group[i], outputs[i]);
      total += group[i].weight * term.loss;
      std::ranges::fill(gradient[i], static_cast<float>(group[i].weight * term.slope));
    }
    return total;
  }

  Metrics metrics(std::span<const Group> groups,
                  std::span<const GroupOutputs> outputs) const override {
    SurrogateMetrics shared;
    for (size_t g = 0; g < groups.size(); ++g) {
      for (size_t i = 0; i < groups[g].size(); ++i) {
        const Surrogate term = surrogate(groups[g][i], outputs[g][i]);
        shared.add(groups[g][i], outputs[g][i], {&term, 1});
      }
    }
    Metrics all = shared.token_metrics();
    for (const Metric& metric : shared.clip_ratios()) all.push_back(metric);
    return all;
  }

 private:
  Surrogate surrogate(const Sequence& sequence, const Outputs& outputs) const {
    const double log_ratio = sum_of_differences(outputs.values, old_logprobs(sequence, outputs));
    return clipped_surrogate(std::exp(log_ratio), sequence.label, range_);
  }

  float temperature_;
  ClipRange range_;
};

class Rloo final : public PolicyGradientMethod {
 public:
  explicit Rloo(const TrainOptions& given) : PolicyGradientMethod(given, 2) {
    const std::vector<double>& range = given.reward_clip_range;
    if (!range.empty() && (range.size() != 2 || !(range[0] <= range[1]))) {
      throw error("--reward-clip-range is {}", fmt::join(range, " "))
          .cure("give the least and then the greatest reward");
    }
  }

  std::unique_ptr<Objective> objective() const override {
    return std::make_unique<RlooObjective>(options());
  }

  bool penalizes_rewards() const override { return true; }

  Advantages advantages(GenerationBatch& generation, const Rewards& rewards) const override {
    Advantages result{.values = rewards.totals};
    if (const std::vector<double>& range = options().reward_clip_range; !range.empty()) {
      for (double& value : result.values) {
        if (!std::isnan(value)) value = std::clamp(value, range[0], range[1]);
      }
    }
    if (beta() != 0) subtract_kl(generation, result.values);
    for (const std::span<double> group : groups_in(result.values, generation.group_size)) {
      result.deviations.push_back(group.size() > 1 ? nan_std(group) : 0);
      // Of n rewards, R - the mean of the others = (R - the mean of all) · n / (n - 1).
      const auto count = static_cast<double>(
          std::ranges::count_if(group, [](double value) { return !std::isnan(value); }));
      center(group);
      for (double& value : group) value *= count > 1 ? count / (count - 1) : std::nan("");
    }
    if (options().normalize_advantages) standardize(result.values);
    return result;
  }

  std::vector<double> loss_weights(const RolloutSlice& slice) const override {
    const size_t count = slice.rollouts.size();
    std::vector<double> weights(count,
                                static_cast<double>(slice.batches) / static_cast<double>(count));
    return weights;
  }

 private:
  void subtract_kl(GenerationBatch& generation, std::span<double> rewards) const {
    double total = 0;
    std::int64_t tokens = 0;
    for (size_t i = 0; i < rewards.size(); ++i) {
      // A masked completion has no log-probabilities, and so no penalty.
      const Rollout& rollout = generation.rollouts[i];
      const double divergence =
          sum_of_differences(rollout.sequence.old, rollout.sequence.reference);
      rewards[i] -= beta() * divergence;
      total += divergence;
      tokens += rollout.loss_tokens();
    }
    generation.metrics.push_back({"kl", total / std::max<double>(1, tokens)});
  }
};

}  // namespace

MethodInfo rloo_method() {
  return {.name = "rloo",
          .learning_rate = 1e-5,
          .max_length = kWholeRows,
          .beta = 0.05,
          .make = make_method<Rloo>};
}

}  // namespace kbit::train
