#include "train/method.h"

#include <algorithm>
#include <array>
#include <vector>

#include "base/log.h"
#include "options/methods.h"
#include "train/estimate.h"

namespace kbit::train {

BatchPlan Method::plan_batches(const Dataset& data, const BatchOptions& batches) const {
  const size_t size = group_size(data.kind);
  std::vector<std::int64_t> lengths = data.lengths();
  std::vector<std::int64_t> group_lengths(lengths.size() / size);
  for (size_t i = 0; i < lengths.size(); ++i) {
    if (i % size != 0) lengths[i] -= data.examples[i].shareable_tokens(data.examples[i - i % size]);
    group_lengths[i / size] += lengths[i];
  }
  return {std::move(group_lengths), batches};
}

double Method::estimate_seconds(const TrainingPlan& plan, const PassCosts& costs) const {
  return costs.training_seconds(plan.data.train) * plan.batches.epoch_after(plan.batches.steps()) +
         costs.scoring_seconds(plan.data.held_out) *
             static_cast<double>(plan.intervals.evaluations());
}

const MethodInfo& method_info(std::string_view name) {
  static const std::array all{
      sft_method(),  dpo_method(),     kto_method(),      grpo_method(),
      rloo_method(), distill_method(), classify_method(), reward_method(),
  };
  if (name.empty()) return all.front();
  const auto found = std::ranges::find(all, name, &MethodInfo::name);
  if (found != all.end()) return *found;
  std::string names;
  for (const MethodInfo& method : all)
    names += (names.empty() ? "" : ", ") + std::string(method.name);
  throw error("--method is '{}'", name).cure("use one of {}", names);
}

TrainOptions with_method_defaults(TrainOptions options, int max_positions) {
  const MethodInfo& method = method_info(options.method);
  options::require_options_of(method.name, options);
  if (options.max_length == 0) options.max_length = std::min(method.max_length, max_positions);
  if (!options.beta) options.beta = method.beta;
  if (options.loss_type.empty() && !method.loss_type.empty())
    options.loss_type = {std::string(method.loss_type)};
  if (!options.disable_dropout && method.disables_dropout && options.lora_dropout > 0) {
    log::info("note: --method {} turns dropout off, as TRL does; --disable-dropout false keeps it",
              method.name);
  }
  options.disable_dropout = options.disable_dropout.value_or(method.disables_dropout);
  return options;
}

}  // namespace kbit::train
