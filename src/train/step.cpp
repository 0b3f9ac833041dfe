#include "train/step.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/progress.h"
#include "train/rounds.h"

namespace kbit::train {
namespace {

/// The passes over some batches of groups, and the outputs that they have given.
class StepPasses {
 public:
  StepPasses(MicroBatchRunner& runner, std::vector<std::span<const Group>> batches)
      : runner_(runner), batches_(std::move(batches)) {
    for (const std::span<const Group> batch : batches_) {
      std::vector<GroupOutputs>& outputs = outputs_.emplace_back();
      for (const Group& group : batch) outputs.emplace_back(group.size());
      groups_ += std::ssize(batch);
    }
  }

  /// Cuts all groups. If `is_separable`, that also keeps replicas busy that would have no group.
  std::vector<GroupPart> parts(bool is_separable) const {
    const std::int64_t ways =
        is_separable && groups_ > 0 ? divide_up(runner_.replicas(), groups_) : 1;
    std::vector<GroupPart> all;
    for (size_t batch = 0; batch < batches_.size(); ++batch) {
      for (size_t index = 0; index < batches_[batch].size(); ++index) {
        const Group& group = batches_[batch][index];
        const std::vector<GroupPart> own =
            cut_group(runner_, group, divide_up(std::ssize(group), ways), batch, index);
        all.insert(all.end(), own.begin(), own.end());
      }
    }
    return all;
  }

  void forward(const Round& round, const PassSettings& settings) {
    std::vector<Outputs> outputs = runner_.forward(round.work, settings);
    auto next = outputs.begin();
    for (const GroupPart& part : round.parts) {
      for (Outputs& own : outputs_of(part)) own = std::move(*next++);
    }
  }

  /// Runs every group once, without dropout. Groups stay whole if they fit, since the rounding of a
  /// shared prompt depends on the sequence that computes it.
  void forward_all(const PassSettings& settings, bool shows_progress) {
    std::optional<Random> no_dropout;
    const std::vector<Round> rounds =
        plan_rounds(runner_, parts(/*is_separable=*/false), no_dropout);
    std::optional<Progress> progress;
    if (shows_progress) progress.emplace("scoring", rounds.size(), Progress::Unit::items);
    for (const Round& round : rounds) {
      forward(round, settings);
      if (progress) progress->advance(1);
    }
  }

  std::span<Outputs> outputs_of(const GroupPart& part) {
    return std::span(outputs_[part.batch][part.group]).subspan(part.first, part.sequences.size());
  }
  /// Returns the part that is all of a part's group.
  GroupPart whole_of(const GroupPart& part) const {
    return {part.batch, part.group, 0, batches_[part.batch][part.group]};
  }
  std::vector<GroupOutputs>& batch_outputs(size_t batch) { return outputs_[batch]; }

 private:
  MicroBatchRunner& runner_;
  std::vector<std::span<const Group>> batches_;
  std::int64_t groups_ = 0;
  /// [batch][group][sequence]
  std::vector<std::vector<GroupOutputs>> outputs_;
};

std::vector<std::span<const Group>> groups_by_batch(const Step& step) {
  std::vector<std::span<const Group>> batches;
  batches.reserve(step.batches.size());
  for (const GroupBatch& batch : step.batches) batches.emplace_back(batch.groups);
  return batches;
}

std::vector<OutputGradient> zero_gradients(std::span<const Outputs> outputs) {
  std::vector<OutputGradient> gradients;
  gradients.reserve(outputs.size());
  for (const Outputs& own : outputs) gradients.emplace_back(own.values.size());
  return gradients;
}

/// Returns the gradient of the step's loss by the outputs of a round. Unless the objective is
/// separable, the outputs of each part's whole group must be known.
std::vector<OutputGradient> round_gradients(const Objective& objective, const Step& step,
                                            StepPasses& passes, const Round& round) {
  std::vector<OutputGradient> all;
  for (const GroupPart& part : round.parts) {
    const GroupPart seen = objective.is_separable() ? part : passes.whole_of(part);
    const std::span<const Outputs> outputs = passes.outputs_of(seen);
    std::vector<OutputGradient> gradients = zero_gradients(outputs);
    objective.loss(seen.sequences, outputs, gradients);
    for (OutputGradient& own :
         std::span(gradients).subspan(part.first - seen.first, part.sequences.size())) {
      for (float& value : own) value = static_cast<float>(value / step.batches[part.batch].divisor);
      all.push_back(std::move(own));
    }
  }
  return all;
}

/// Returns the loss and the metrics, once every group has its outputs.
StepLoss loss_of(const Objective& objective, const Step& step, StepPasses& passes) {
  StepLoss result{.metrics = step.metrics};
  Metrics sums;
  std::vector<double> weights;
  for (size_t index = 0; index < step.batches.size(); ++index) {
    const GroupBatch& batch = step.batches[index];
    if (batch.groups.empty()) continue;
    const std::vector<GroupOutputs>& outputs = passes.batch_outputs(index);
    double loss = 0;
    for (size_t i = 0; i < outputs.size(); ++i) {
      std::vector<OutputGradient> unused = zero_gradients(outputs[i]);
      loss += objective.loss(batch.groups[i], outputs[i], unused);
    }
    result.loss += loss / batch.divisor;
    for (const Metric& metric : objective.metrics(batch.groups, outputs)) {
      const size_t place = std::ranges::find(sums, metric.name, &Metric::name) - sums.begin();
      if (place == sums.size()) {
        sums.push_back({metric.name});
        weights.push_back(0);
      }
      sums[place].value += batch.metric_weight * metric.value;
      weights[place] += batch.metric_weight;
    }
  }
  for (size_t i = 0; i < sums.size(); ++i)
    result.metrics.push_back({sums[i].name, sums[i].value / weights[i]});
  return result;
}

std::optional<float> constant_gradient_of(const Objective& objective, const Step& step) {
  const std::optional<float> gradient = objective.constant_gradient();
  if (!gradient || step.batches.empty()) return {};
  const double divisor = step.batches.front().divisor;
  for (const GroupBatch& batch : step.batches) KBIT_CHECK(batch.divisor == divisor);
  return static_cast<float>(*gradient / divisor);
}

}  // namespace

std::vector<GroupOutputs> score_groups(MicroBatchRunner& runner, const Adapter* adapter,
                                       std::span<const Group> groups, const OutputSpec& outputs) {
  StepPasses passes(runner, {groups});
  passes.forward_all({Pass::scoring, adapter, outputs}, /*shows_progress=*/false);
  return std::move(passes.batch_outputs(0));
}

std::vector<GroupOutputs> evaluate_groups(MicroBatchRunner& runner, const Adapter* adapter,
                                          std::span<const Group> groups,
                                          const OutputSpec& outputs) {
  StepPasses passes(runner, {groups});
  passes.forward_all({Pass::inference, adapter, outputs}, /*shows_progress=*/true);
  return std::move(passes.batch_outputs(0));
}

void add_reference(MicroBatchRunner& runner, const Adapter* reference, std::span<Group> groups,
                   float temperature) {
  std::vector<GroupOutputs> outputs =
      score_groups(runner, reference, groups, {.temperature = temperature});
  for (size_t group = 0; group < groups.size(); ++group) {
    for (size_t i = 0; i < groups[group].size(); ++i)
      groups[group][i].reference = std::move(outputs[group][i].values);
  }
}

StepLoss evaluate_step(MicroBatchRunner& runner, const Adapter* adapter, const Objective& objective,
                       const Step& step) {
  // A log-ratio is 0 at first only if the policy has the arithmetic that the reference had.
  const bool has_reference = std::ranges::any_of(step.batches, [](const GroupBatch& batch) {
    return !batch.groups.empty() && !batch.groups.front().front().reference.empty();
  });
  StepPasses passes(runner, groups_by_batch(step));
  passes.forward_all(
      {has_reference ? Pass::scoring : Pass::inference, adapter, objective.outputs()},
      /*shows_progress=*/true);
  return loss_of(objective, step, passes);
}

StepResult take_step(MicroBatchRunner& runner, const Adapter& adapter, Optimizer& optimizer,
                     const Objective& objective, const Step& step, const Update& update) {
  StepPasses passes(runner, groups_by_batch(step));
  const PassSettings training{Pass::training, &adapter, objective.outputs(),
                              constant_gradient_of(objective, step)};
  const bool is_separable = objective.is_separable() || training.constant_gradient;
  StepResult result;
  std::vector<GroupPart> complete;
  std::vector<GroupPart> partial;
  for (const GroupPart& part : passes.parts(is_separable)) {
    const bool is_whole = part.sequences.size() == passes.whole_of(part).sequences.size();
    (is_separable || is_whole ? complete : partial).push_back(part);
    for (const Sequence& sequence : part.sequences)
      result.tokens += std::ssize(sequence.example->ids);
  }
  result.tokens = step.tokens.value_or(result.tokens);

  std::optional<Random> seeds;
  if (update.dropout_seed) seeds.emplace(*update.dropout_seed);
  std::vector<Round> rounds = plan_rounds(runner, std::move(complete), seeds);
  // The gradient of a part depends on the rest of its group, so all parts are scored first. Their
  // second pass has the same dropout masks.
  for (Round& round : plan_rounds(runner, std::move(partial), seeds)) {
    passes.forward(round, {Pass::scoring, &adapter, training.outputs});
    rounds.push_back(std::move(round));
  }
  for (const Round& round : rounds) {
    passes.forward(round, training);
    if (!training.constant_gradient)
      runner.backward(round_gradients(objective, step, passes, round));
  }
  runner.gather_gradients(adapter);

  static_cast<StepLoss&>(result) = loss_of(objective, step, passes);
  result.grad_norm = optimizer.gradient_norm();
  result.is_applied = std::isfinite(result.loss) && std::isfinite(result.grad_norm);
  if (result.is_applied) {
    optimizer.step(update.count, update.learning_rate, result.grad_norm);
  } else {
    optimizer.clear_gradients();
  }
  return result;
}

}  // namespace kbit::train
