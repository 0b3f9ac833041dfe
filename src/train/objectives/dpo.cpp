// Direct preference optimization (DPO; Rafailov et al. 2023, arXiv:2305.18290). With c and r the
// log-ratios log policy - log reference of the chosen and the rejected completion, Δ = c - r, and
// Δ̄ = c / (chosen tokens) - r / (rejected tokens), a pair's loss is a weighted sum of:
//
//   sigmoid        -log σ(βΔ)
//   sigmoid_norm   -log σ(βΔ̄)
//   ipo            (Δ̄ - 1 / 2β)²                                         arXiv:2310.12036
//   hinge          max(0, 1 - βΔ)                                        arXiv:2305.10425
//   robust         (-(1 - ε) log σ(βΔ) + ε log σ(-βΔ)) / (1 - 2ε)        arXiv:2403.00409
//   apo_zero       σ(-βc) + σ(βr)                                        arXiv:2408.06266
//   apo_down       σ(βc) + σ(-βΔ)                                        arXiv:2408.06266
//   bco_pair       -log σ(βc) - log σ(-βr)                               arXiv:2404.04656
//   sft            the cross-entropy of the batch's chosen tokens
#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include <fmt/ranges.h>

#include "base/log.h"
#include "train/estimate.h"
#include "train/objectives/data_source.h"
#include "train/objectives/preference.h"

namespace kbit::train {
namespace {

/// What a pair's loss depends on.
struct DpoPair {
  double beta;
  double label_smoothing;
  /// The log-ratios, and the completions' lengths.
  double chosen;
  double rejected;
  double chosen_tokens;
  double rejected_tokens;
  /// The chosen completion's log-probability, and 1 / the mean length of the batch's chosen ones.
  double chosen_logprob;
  double sft_weight;
};

/// A function of the two completions' log-probabilities, with its derivatives by them.
struct PairValue {
  double value = 0;
  double d_chosen = 0;
  double d_rejected = 0;

  PairValue operator+(const PairValue& other) const {
    return {value + other.value, d_chosen + other.d_chosen, d_rejected + other.d_rejected};
  }
  PairValue operator*(double factor) const {
    return {factor * value, factor * d_chosen, factor * d_rejected};
  }
  /// The chain rule, for a function that has this `result` and `slope` at `value`.
  PairValue through(double result, double slope) const {
    return {result, slope * d_chosen, slope * d_rejected};
  }
};

/// Returns a · c + b · r.
PairValue mix_ratios(const DpoPair& p, double a, double b) {
  return {a * p.chosen + b * p.rejected, a, b};
}

PairValue scaled_margin(const DpoPair& p) {
  return mix_ratios(p, 1, -1) * p.beta;
}

PairValue margin_per_token(const DpoPair& p) {
  return mix_ratios(p, 1 / p.chosen_tokens, -1 / p.rejected_tokens);
}

PairValue sigmoid_of(const PairValue& x) {
  return x.through(sigmoid(x.value), sigmoid(x.value) * sigmoid(-x.value));
}

/// Returns -log σ(x).
PairValue logistic_loss(const PairValue& x) {
  return x.through(-log_sigmoid(x.value), -sigmoid(-x.value));
}

struct DpoLoss {
  std::string_view name;
  PairValue (*of)(const DpoPair& p);
};

constexpr std::array<DpoLoss, 9> kDpoLosses{{
    {"sigmoid", [](const DpoPair& p) { return logistic_loss(scaled_margin(p)); }},
    {"sigmoid_norm", [](const DpoPair& p) { return logistic_loss(margin_per_token(p) * p.beta); }},
    {"ipo",
     [](const DpoPair& p) {
       const PairValue margin = margin_per_token(p);
       const double gap = margin.value - 1 / (2 * p.beta);
       return margin.through(gap * gap, 2 * gap);
     }},
    {"hinge",
     [](const DpoPair& p) {
       const PairValue margin = scaled_margin(p);
       return margin.value >= 1 ? PairValue() : margin.through(1 - margin.value, -1);
     }},
    {"robust",
     [](const DpoPair& p) {
       const double flips = p.label_smoothing;
       return (logistic_loss(scaled_margin(p)) * (1 - flips) +
               logistic_loss(scaled_margin(p) * -1) * -flips) *
              (1 / (1 - 2 * flips));
     }},
    {"apo_zero",
     [](const DpoPair& p) {
       return sigmoid_of(mix_ratios(p, -p.beta, 0)) + sigmoid_of(mix_ratios(p, 0, p.beta));
     }},
    {"apo_down",
     [](const DpoPair& p) {
       return sigmoid_of(mix_ratios(p, p.beta, 0)) + sigmoid_of(scaled_margin(p) * -1);
     }},
    {"bco_pair",
     [](const DpoPair& p) {
       return logistic_loss(mix_ratios(p, p.beta, 0)) + logistic_loss(mix_ratios(p, 0, -p.beta));
     }},
    {"sft", [](const DpoPair& p) { return PairValue{p.chosen_logprob, 1, 0} * -p.sft_weight; }},
}};

const DpoLoss& dpo_loss_named(std::string_view name) {
  const auto found = std::ranges::find(kDpoLosses, name, &DpoLoss::name);
  if (found != kDpoLosses.end()) return *found;
  std::array<std::string_view, kDpoLosses.size()> names;
  std::ranges::transform(kDpoLosses, names.begin(), &DpoLoss::name);
  throw error("--loss-type {} is not supported for DPO", name)
      .cure("use {}", fmt::join(names, ", "));
}

/// A group is the chosen and then the rejected sequence. The chosen one's `weight` is that of its
/// tokens in the `sft` term.
class DpoObjective final : public Objective {
 public:
  explicit DpoObjective(const TrainOptions& options)
      : beta_(positive_beta(options)), label_smoothing_(options.label_smoothing) {
    const std::vector<double>& weights = options.loss_weights;
    if (!weights.empty() && weights.size() != options.loss_type.size()) {
      throw error("--loss-weights is {}, but --loss-type is {}", fmt::join(weights, " "),
                  fmt::join(options.loss_type, " "))
          .cure("give one weight for each loss type");
    }
    for (size_t i = 0; i < options.loss_type.size(); ++i)
      terms_.emplace_back(&dpo_loss_named(options.loss_type[i]), weights.empty() ? 1 : weights[i]);
    if (std::ranges::count(options.loss_type, "robust") == 0) {
      if (label_smoothing_ == 0) return;
      log::warning(
          "--label-smoothing has no effect on --loss-type {}, as in TRL; it is for --loss-type "
          "robust",
          fmt::join(options.loss_type, " "));
    } else if (!(label_smoothing_ >= 0 && label_smoothing_ < 0.5)) {
      throw error("--label-smoothing is {}", label_smoothing_)
          .cure("give the probability of a flipped preference, which is below 0.5");
    }
  }

  OutputSpec outputs() const override { return {.has_statistics = true}; }

  double loss(std::span<const Sequence> group, std::span<const Outputs> outputs,
              std::span<OutputGradient> gradient) const override {
    const auto length = [&](int i) { return std::max<double>(1, outputs[i].values.size()); };
    const DpoPair pair{beta_,
                       label_smoothing_,
                       log_ratio(group[0], outputs[0]),
                       log_ratio(group[1], outputs[1]),
                       length(0),
                       length(1),
                       outputs[0].sum(),
                       group[0].weight};
    PairValue total;
    for (const auto& [term, weight] : terms_) total = total + term->of(pair) * weight;
    std::ranges::fill(gradient[0], static_cast<float>(total.d_chosen));
    std::ranges::fill(gradient[1], static_cast<float>(total.d_rejected));
    return total.value;
  }

  Metrics metrics(std::span<const Group> groups,
                  std::span<const GroupOutputs> outputs) const override {
    PreferenceMetrics sides(beta_);
    double wins = 0;
    for (size_t i = 0; i < groups.size(); ++i) {
      sides.add(groups[i][0], outputs[i][0], true);
      sides.add(groups[i][1], outputs[i][1], false);
      if (log_ratio(groups[i][0], outputs[i][0]) > log_ratio(groups[i][1], outputs[i][1])) ++wins;
    }
    Metrics means = sides.means();
    means.push_back({"rewards/accuracies", wins / static_cast<double>(groups.size())});
    means.push_back({"mean_token_accuracy", sides.chosen_tokens().accuracy()});
    return means;
  }

 private:
  double beta_;
  double label_smoothing_;
  /// Each loss with its weight.
  std::vector<std::pair<const DpoLoss*, double>> terms_;
};

class DpoSource final : public DataSource {
 public:
  explicit DpoSource(const MethodContext& context) : DataSource(context.plan), cache_(context) {}

  Step step(std::int64_t index) override {
    // A GPU's results depend on the batch, so a run that resumes in a later epoch computes the
    // reference in the batches of the first, as an unbroken run did.
    const std::int64_t first_epoch = plan().batches.steps_per_epoch();
    for (; index >= first_epoch && replayed_ < first_epoch; ++replayed_)
      DataSource::step(replayed_);
    return DataSource::step(index);
  }

 private:
  Step make_step(const Dataset& data, std::span<const BatchIndices> batches) override {
    Step made = DataSource::make_step(data, batches);
    cache_.fill(made);
    for (GroupBatch& batch : made.batches) {
      double tokens = 0;
      for (const Group& pair : batch.groups)
        tokens += static_cast<double>(pair[0].reference.size());
      const double weight = static_cast<double>(batch.groups.size()) / std::max(1.0, tokens);
      for (Group& pair : batch.groups) pair[0].weight = static_cast<float>(weight);
    }
    return made;
  }

  ReferenceCache cache_;
  std::int64_t replayed_ = 0;
};

class Dpo final : public Method {
 public:
  explicit Dpo(const TrainOptions& given) : Method(given), objective_(given) {}

  void choose_rows(const OpenedModel& /*opened*/, DataOptions& rows) const override {
    rows.kind = RowKind::pairs;
  }
  bool needs_reference() const override { return true; }
  void add_needs(const OpenedModel& /*opened*/, const TrainingPlan& plan,
                 MemoryNeeds& needs) const override {
    needs.data += ReferenceCache::bytes(plan.data);
  }
  double estimate_seconds(const TrainingPlan& plan, const PassCosts& costs) const override {
    const double seen = std::min(1.0, plan.batches.epoch_after(plan.batches.steps()));
    return Method::estimate_seconds(plan, costs) + seen * costs.scoring_seconds(plan.data.train) +
           (plan.intervals.evaluations() > 0 ? costs.scoring_seconds(plan.data.held_out) : 0);
  }

  std::unique_ptr<Objective> objective() const override {
    return std::make_unique<DpoObjective>(objective_);
  }
  std::unique_ptr<BatchSource> batch_source(const MethodContext& context) override {
    return std::make_unique<DpoSource>(context);
  }

 private:
  DpoObjective objective_;
};

}  // namespace

MethodInfo dpo_method() {
  return {.name = "dpo",
          .learning_rate = kPreferenceLearningRate,
          .max_length = 1024,
          .beta = 0.1,
          .loss_type = "sigmoid",
          .disables_dropout = true,
          .make = make_method<Dpo>};
}

}  // namespace kbit::train
