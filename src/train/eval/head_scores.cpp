#include "train/eval/head_scores.h"

#include <utility>
#include <vector>

#include "runtime/ranks/driver.h"
#include "train/eval/confusion.h"
#include "train/head_training.h"
#include "train/objectives/classify.h"
#include "train/objectives/data_source.h"
#include "train/objectives/reward.h"
#include "train/plan.h"
#include "train/step.h"

namespace kbit::train {
namespace {

/// Returns a series without rows, whose keys are those of each group's first example.
Series series_of_groups(std::string name, const Dataset& data) {
  Series series{std::move(name)};
  const std::vector<std::uint64_t> keys = example_keys(data);
  for (size_t i = 0; i < keys.size(); i += group_size(data.kind)) series.keys.push_back(keys[i]);
  return series;
}

Series loss_of_groups(const Objective& objective, const Dataset& data,
                      std::span<const Group> groups, std::span<const GroupOutputs> outputs) {
  Series losses = series_of_groups("loss", data);
  losses.is_lower_better = true;
  for (size_t i = 0; i < groups.size(); ++i) {
    std::vector unused(groups[i].size(), OutputGradient(outputs[i][0].values.size()));
    losses.rows.push_back({objective.loss(groups[i], outputs[i], unused), 1});
  }
  return losses;
}

}  // namespace

TrainingData read_head_rows(const OpenedModel& opened, DataOptions sources, const ModelText& text) {
  const ScoreHead& head = opened.architecture.score_head.value();
  sources.kind = head.outputs() == 1 ? RowKind::scored_pairs : RowKind::classes;
  sources.classes = known_classes(opened);
  if (sources.kind == RowKind::classes && sources.classes.empty()) {
    throw error("{} has the problem_type {}, and only single labels and pairs can be scored",
                opened.name, name_of(head.problem_type))
        .cure("get its outputs with `kbit run`, and score those");
  }
  TrainingData data = read_training_data(opened, sources, text);
  mark_pooled_tokens(head, data);
  return data;
}

void add_head_scores(const LoadedBase& base, const Adapter* adapter, const Dataset& data,
                     Measurement& result) {
  const std::vector<Group> groups =
      groups_of_data(data, whole_batch(data.examples.size() / group_size(data.kind)));
  const auto runner =
      ranks::make_micro_batch_runner(base.backend, base.decoder, base.plan.compute, base.limits);
  const std::vector<GroupOutputs> outputs =
      evaluate_groups(*runner, adapter, groups, {.kind = OutputKind::score_logits});
  Series hits = series_of_groups("accuracy", data);
  if (data.kind == RowKind::classes) {
    Confusion confusion;
    for (size_t i = 0; i < groups.size(); ++i)
      hits.rows.push_back({confusion.add(data.labels[i], outputs[i][0].values) ? 1.0 : 0.0, 1});
    result.series = {loss_of_groups(ClassifyObjective(), data, groups, outputs), hits};
    result.score.f1 = confusion.macro_f1();
    result.score.confusion = confusion.matrix(static_cast<int>(outputs[0][0].values.size()));
  } else {
    Series margins = series_of_groups("margin", data);
    for (const GroupOutputs& pair : outputs) {
      const double margin = pair[0].values[0] - pair[1].values[0];
      hits.rows.push_back({margin > 0 ? 1.0 : 0.0, 1});
      margins.rows.push_back({margin, 1});
    }
    result.series = {loss_of_groups(RewardObjective(0), data, groups, outputs), hits, margins};
  }
  result.score.loss = estimate_mean(result.series.front().rows).value;
}

}  // namespace kbit::train
