// Kahneman-Tversky optimization (KTO; Ethayarajh et al. 2024, arXiv:2402.01306). With x the
// log-ratio log policy - log reference of a completion, a row's loss is
//
//   desirable_weight · σ(β(z - x))     if the completion is desirable
//   undesirable_weight · σ(β(x - z))   otherwise
//
// The reference point z estimates the KL divergence, and has no gradient. Each prompt of a batch is
// joined to the completion of the row before it, and z is the mean of x over those mismatched rows,
// or 0 if that is negative. The loss type apo_zero_unpaired (arXiv:2408.06266) has z = 0.
#include <algorithm>
#include <unordered_map>

#include <fmt/ranges.h>

#include "base/log.h"
#include "train/estimate.h"
#include "train/objectives/data_source.h"
#include "train/objectives/preference.h"
#include "train/plan.h"
#include "train/step.h"

namespace kbit::train {
namespace {

/// A group is one sequence, whose `baseline` is z.
class KtoObjective final : public Objective {
 public:
  explicit KtoObjective(const TrainOptions& options)
      : beta_(positive_beta(options)),
        desirable_weight_(options.desirable_weight),
        undesirable_weight_(options.undesirable_weight) {}

  OutputSpec outputs() const override { return {.has_statistics = true}; }

  double loss(std::span<const Sequence> group, std::span<const Outputs> outputs,
              std::span<OutputGradient> gradient) const override {
    const bool is_desirable = group[0].label != 0;
    const double weight = is_desirable ? desirable_weight_ : undesirable_weight_;
    const double slope = is_desirable ? -beta_ : beta_;
    const double x = slope * (log_ratio(group[0], outputs[0]) - group[0].baseline);
    std::ranges::fill(gradient[0], static_cast<float>(weight * slope * sigmoid(x) * sigmoid(-x)));
    return weight * sigmoid(x);
  }

  Metrics metrics(std::span<const Group> groups,
                  std::span<const GroupOutputs> outputs) const override {
    PreferenceMetrics sides(beta_);
    double baselines = 0;
    for (size_t i = 0; i < groups.size(); ++i) {
      sides.add(groups[i][0], outputs[i][0], groups[i][0].label != 0);
      baselines += groups[i][0].baseline;
    }
    Metrics means = sides.means();
    means.push_back({"kl", baselines / static_cast<double>(groups.size())});
    return means;
  }

 private:
  double beta_;
  double desirable_weight_;
  double undesirable_weight_;
};

/// Joins the prompt of `row` to the completion of `other`, and cuts the result to `max_length`.
Example mismatched_row(const Example& row, const Example& other, size_t max_length) {
  Example joined{{row.ids.begin(), row.ids.end() - row.trained_tokens()}};
  joined.trained.assign(joined.ids.size(), false);
  joined.ids.insert(joined.ids.end(), other.ids.end() - other.trained_tokens(), other.ids.end());
  joined.ids.resize(std::min(joined.ids.size(), max_length));
  joined.trained.resize(joined.ids.size(), true);
  return joined;
}

/// How the rows that estimate z are made.
struct MismatchedRows {
  /// The rows that share one z, or 0 if z is 0.
  size_t batch_size = 0;
  size_t max_length = 0;
};

class KtoSource final : public DataSource {
 public:
  KtoSource(const MethodContext& context, MismatchedRows mismatched)
      : DataSource(context.plan),
        runner_(context.runner),
        policy_(context.policy),
        cache_(context),
        mismatched_(mismatched) {}

 private:
  Step make_step(const Dataset& data, std::span<const BatchIndices> batches) override {
    Step made = DataSource::make_step(data, batches);
    cache_.fill(made);
    if (mismatched_.batch_size == 0) return made;
    // The held-out rows come as one large batch, which is cut to the size of those in training.
    std::vector<std::span<Group>> chunks;
    for (GroupBatch& batch : made.batches) {
      for (std::span left(batch.groups); !left.empty(); left = left.subspan(chunks.back().size()))
        chunks.push_back(left.first(std::min(left.size(), mismatched_.batch_size)));
    }
    set_baselines(chunks);
    return made;
  }

  /// Sets z from the mismatched rows of each chunk.
  void set_baselines(std::span<const std::span<Group>> chunks) {
    Step mismatched;
    std::vector<Group>& rows = mismatched.batches.emplace_back().groups;
    for (const std::span<Group> chunk : chunks) {
      for (size_t i = 0; i < chunk.size(); ++i) {
        const Example* row = chunk[i][0].example;
        const Example& before = *chunk[(i + chunk.size() - 1) % chunk.size()][0].example;
        Example& joined = joined_[row] = mismatched_row(*row, before, mismatched_.max_length);
        rows.push_back({Sequence{&joined}});
      }
    }
    cache_.fill(mismatched);
    const std::vector<GroupOutputs> outputs = score_groups(runner_, policy_.get(), rows, {});
    size_t next = 0;
    for (const std::span<Group> chunk : chunks) {
      double sum = 0;
      for (const size_t end = next + chunk.size(); next < end; ++next)
        sum += log_ratio(rows[next][0], outputs[next][0]);
      const double baseline = std::max(sum / static_cast<double>(chunk.size()), 0.0);
      for (Group& group : chunk) group[0].baseline = static_cast<float>(baseline);
    }
  }

  MicroBatchRunner& runner_;
  std::shared_ptr<const Adapter> policy_;
  ReferenceCache cache_;
  MismatchedRows mismatched_;
  /// The mismatched row of each row. It is the same in every epoch, and keeps its address.
  std::unordered_map<const Example*, Example> joined_;
};

class Kto final : public Method {
 public:
  explicit Kto(const TrainOptions& given) : Method(given), objective_(given) {
    const std::vector<std::string>& types = given.loss_type;
    if (types.size() != 1 || (types[0] != "kto" && types[0] != "apo_zero_unpaired")) {
      throw error("--loss-type {} is not supported for KTO", fmt::join(types, " "))
          .cure("use kto or apo_zero_unpaired");
    }
    if (types[0] != "kto") return;
    if (given.per_device_train_batch_size < 2) {
      throw error("KTO compares the rows of a batch, but --per-device-train-batch-size is {}",
                  given.per_device_train_batch_size)
          .cure(
              "set it to 2 or more, since a batch that exceeds the memory is split anyway, or use "
              "--loss-type apo_zero_unpaired");
    }
    mismatched_.batch_size = given.per_device_train_batch_size;
  }

  void choose_rows(const OpenedModel& /*opened*/, DataOptions& rows) const override {
    rows.kind = RowKind::labelled_completions;
  }

  void accept_data(OpenedModel& opened, const TrainingData& data) override {
    mismatched_.max_length = resolve_max_length(opened, options());
    warn_if_unbalanced(data.train.labels);
  }

  // Every epoch has the same batches, so the reference scores each mismatched row only once.
  BatchPlan plan_batches(const Dataset& data, const BatchOptions& batches) const override {
    BatchOptions fixed = batches;
    fixed.shuffles_each_epoch = false;
    return Method::plan_batches(data, fixed);
  }

  bool needs_reference() const override { return true; }

  void add_needs(const OpenedModel& /*opened*/, const TrainingPlan& plan,
                 MemoryNeeds& needs) const override {
    // The mismatched rows take as much memory as the rows themselves.
    needs.data = (needs.data + ReferenceCache::bytes(plan.data)) * (estimates_kl() ? 2 : 1);
    if (!estimates_kl()) return;
    // A mismatched row may join the longest prompt to the longest completion.
    std::int64_t prompt = 0;
    std::int64_t completion = 0;
    for (const Dataset* part : {&plan.data.train, &plan.data.held_out}) {
      for (const Example& row : part->examples) {
        prompt = std::max(prompt, std::ssize(row.ids) - row.trained_tokens());
        completion = std::max(completion, row.trained_tokens());
      }
    }
    needs.longest_row =
        static_cast<int>(std::min<size_t>(prompt + completion, mismatched_.max_length));
    needs.tokens = std::max(needs.tokens, needs.longest_row);
  }

  double estimate_seconds(const TrainingPlan& plan, const PassCosts& costs) const override {
    const double epochs = plan.batches.epoch_after(plan.batches.steps());
    const auto evaluations = static_cast<double>(plan.intervals.evaluations());
    // The reference scores the rows once. Both models score the mismatched rows, if there are any.
    const auto passes = [&](double uses) {
      return estimates_kl() ? 2 * std::min(1.0, uses) + uses : std::min(1.0, uses);
    };
    return Method::estimate_seconds(plan, costs) +
           passes(epochs) * costs.scoring_seconds(plan.data.train) +
           passes(evaluations) * costs.scoring_seconds(plan.data.held_out);
  }

  std::unique_ptr<Objective> objective() const override {
    return std::make_unique<KtoObjective>(objective_);
  }
  std::unique_ptr<BatchSource> batch_source(const MethodContext& context) override {
    return std::make_unique<KtoSource>(context, mismatched_);
  }

 private:
  bool estimates_kl() const { return mismatched_.batch_size != 0; }

  /// The paper advises that the desirable rows weigh 1 to 4/3 times as much as the others, in all.
  void warn_if_unbalanced(std::span<const int> labels) const {
    const std::int64_t good = std::ranges::count(labels, 1);
    const std::int64_t bad = std::ssize(labels) - good;
    if (good == 0 || bad == 0) {
      return log::warning("all {} rows are {}, and KTO works best with both kinds", labels.size(),
                          good == 0 ? "undesirable" : "desirable");
    }
    const double least =
        options().undesirable_weight * static_cast<double>(bad) / static_cast<double>(good);
    // The bounds are advised with two decimals.
    const double weight = options().desirable_weight;
    if (good == bad || (weight >= least - 0.005 && weight <= least * 4 / 3 + 0.005)) return;
    log::warning(
        "the data has {} desirable and {} undesirable rows; to balance them, set "
        "--desirable-weight to between {:.2f} and {:.2f}",
        good, bad, least, least * 4 / 3);
  }

  KtoObjective objective_;
  MismatchedRows mismatched_;
};

}  // namespace

MethodInfo kto_method() {
  return {.name = "kto",
          .learning_rate = kPreferenceLearningRate,
          .max_length = 1024,
          .beta = 0.1,
          .loss_type = "kto",
          .disables_dropout = true,
          .make = make_method<Kto>};
}

}  // namespace kbit::train
