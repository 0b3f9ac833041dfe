#include "train/online/rollout_schedule.h"

#include <algorithm>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/strings.h"
#include "train/data/shuffle.h"

namespace kbit::train {
namespace {

std::int64_t batches_per_generation(const TrainOptions& options) {
  if (!options.generation_batch_size)
    return options.steps_per_generation.value_or(options.gradient_accumulation_steps);
  const int size = *options.generation_batch_size;
  const int batch = options.per_device_train_batch_size;
  if (size % batch != 0) {
    throw error("--generation-batch-size is {}, which is no whole number of batches of {}", size,
                batch)
        .cure("make it a multiple of --per-device-train-batch-size");
  }
  if (options.steps_per_generation.value_or(size / batch) != size / batch) {
    throw error("--generation-batch-size {} means {} batches, but --steps-per-generation is {}",
                size, size / batch, *options.steps_per_generation)
        .cure("give only one of them");
  }
  return size / batch;
}

void require_rollout_count(std::string_view option, std::int64_t count) {
  constexpr std::int64_t kMost = 1 << 16;
  if (count < 1 || count > kMost)
    throw error("{} is {}", option, count).cure("give a number from 1 to {}", kMost);
}

}  // namespace

GenerationShape::GenerationShape(const TrainOptions& options, int num_generations)
    : group_size(num_generations),
      batch_size(options.per_device_train_batch_size),
      accumulation(options.gradient_accumulation_steps),
      batches(0),
      iterations(options.num_iterations) {
  require_rollout_count(spell_options("--num-generations"), group_size);
  require_rollout_count(spell_options("--per-device-train-batch-size"), batch_size);
  require_rollout_count(spell_options("--gradient-accumulation-steps"), accumulation);
  require_rollout_count(spell_options("--num-iterations"), iterations);
  batches = batches_per_generation(options);
  require_rollout_count(spell_options("--steps-per-generation"), batches);
  if (completions() % group_size == 0) return;
  throw error("a generation batch has {} ({} of {}), which is no whole number of groups of {}",
              counted(completions(), "completion"), batches, batch_size, group_size)
      .cure(
          "batch sizes count completions, so make --per-device-train-batch-size a multiple of "
          "--num-generations");
}

RolloutSchedule::RolloutSchedule(const TrainOptions& options, const GenerationShape& shape,
                                 std::int64_t rows)
    : shape_(shape),
      rows_(rows),
      shuffles_(options.shuffle && options.shuffle_dataset.value_or(true)),
      seed_(options.seed),
      generations_per_epoch_(std::max<std::int64_t>(1, rows / shape.prompts())),
      steps_per_epoch_(divide_up(generations_per_epoch_ * shape.cycle(), shape.accumulation)) {}

BatchPlan RolloutSchedule::plan_batches(BatchOptions options) const {
  options.per_device_train_batch_size = 1;
  options.shuffle = false;
  return {std::vector<std::int64_t>(generations_per_epoch_ * shape_.cycle(), 1), options};
}

std::vector<RolloutSchedule::Part> RolloutSchedule::parts_of(std::int64_t index) const {
  const std::int64_t earlier = index / steps_per_epoch_ * generations_per_epoch_;
  const std::int64_t first = index % steps_per_epoch_ * shape_.accumulation;
  const std::int64_t end =
      std::min(first + shape_.accumulation, generations_per_epoch_ * shape_.cycle());
  std::vector<Part> parts;
  for (std::int64_t batch = first; batch < end; ++batch) {
    if (batch == first || batch % shape_.batches == 0)
      parts.push_back({earlier + batch / shape_.cycle(), batch % shape_.batches, 0});
    ++parts.back().batches;
  }
  return parts;
}

std::int64_t RolloutSchedule::first_step_of(std::int64_t generation) const {
  return generation / generations_per_epoch_ * steps_per_epoch_ +
         generation % generations_per_epoch_ * shape_.cycle() / shape_.accumulation;
}

std::vector<std::int64_t> RolloutSchedule::rows_of(std::int64_t generation) const {
  std::vector<std::int64_t> order;
  if (shuffles_) order = shuffled(rows_, seed_, generation / generations_per_epoch_);
  std::vector<std::int64_t> rows;
  rows.reserve(shape_.prompts());
  for (std::int64_t i = 0; i < shape_.prompts(); ++i) {
    const std::int64_t place = (generation % generations_per_epoch_ * shape_.prompts() + i) % rows_;
    rows.push_back(shuffles_ ? order[place] : place);
  }
  return rows;
}

}  // namespace kbit::train
