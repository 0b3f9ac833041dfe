#include "train/online/rollout_source.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "base/error.h"
#include "base/random.h"
#include "runtime/model_state.h"
#include "runtime/ranks/sampling.h"
#include "train/online/statistics.h"
#include "train/online/stop_tokens.h"
#include "train/training_plan.h"

namespace kbit::train {
namespace {

constexpr const char* kSamplingPolicyFile = "sampling_policy.safetensors";
/// Generation batches use the streams from 0 up.
constexpr std::int64_t kHeldOutRolloutStream = -1;

std::uint64_t completion_seed(std::uint64_t seed, std::int64_t stream, std::int64_t prompt,
                              std::int64_t place) {
  for (const std::int64_t part : {stream, prompt, place}) seed = mix_bits(seed) + part;
  return seed;
}

Rollout rollout_of(std::span<const TokenId> prompt, SampledCompletion completion,
                   std::int64_t step) {
  if (completion.finish == Finish::failed) {
    if (step == 0) throw not_finite_error();
    throw Diverged(
        error("training has diverged: the logits are not finite in sampling after step {}", step)
            .cure("lower --learning-rate, and start from an earlier checkpoint with --adapter"));
  }
  Rollout rollout{.is_truncated = completion.finish == Finish::length};
  Example& example = rollout.example;
  example.ids.assign(prompt.begin(), prompt.end());
  example.ids.insert(example.ids.end(), completion.ids.begin(), completion.ids.end());
  example.trained.resize(prompt.size(), false);
  example.trained.resize(example.ids.size(), true);
  rollout.sequence.sampler = std::move(completion.logprobs);
  return rollout;
}

void add_length_metrics(GenerationBatch& generation) {
  std::vector<double> lengths;
  std::vector<double> terminated;
  for (const Rollout& rollout : generation.rollouts) {
    lengths.push_back(static_cast<double>(rollout.completion().size()));
    if (!rollout.is_truncated) terminated.push_back(lengths.back());
  }
  add_spread(generation.metrics, "completions/{}_length", lengths);
  generation.metrics.push_back(
      {"completions/clipped_ratio",
       1 - static_cast<double>(terminated.size()) / static_cast<double>(lengths.size())});
  add_spread(generation.metrics, "completions/{}_terminated_length", terminated);
}

/// Returns each metric's mean over the slices' generation batches that have it.
Metrics mean_generation_metrics(std::span<const RolloutSlice> slices) {
  Metrics means;
  std::map<std::string, std::vector<double>> values;
  for (const RolloutSlice& slice : slices) {
    for (const auto& [name, value] : slice.generation.metrics) {
      if (!values.contains(name)) means.push_back({name, 0});
      values[name].push_back(value);
    }
  }
  for (Metric& mean : means) mean.value = nan_mean(values[mean.name]);
  std::erase_if(means, [](const Metric& mean) { return std::isnan(mean.value); });
  return means;
}

}  // namespace

std::vector<Group> groups_of(std::span<const Rollout> rollouts) {
  std::vector<Group> groups;
  std::int64_t previous = -1;
  for (const Rollout& rollout : rollouts) {
    if (rollout.is_skipped) continue;
    if (std::exchange(previous, rollout.group) != rollout.group) groups.emplace_back();
    groups.back().push_back(rollout.sequence);
  }
  return groups;
}

RolloutSource::RolloutSource(const TrainOptions& options, const MethodContext& context,
                             const Settings& settings)
    : context_(context),
      settings_(settings),
      seed_(options.seed),
      schedule_(options, settings.shape, std::ssize(context.plan.data.train.examples)),
      sampler_{.compute = context.model.compute,
               .limits = plan_rollout_memory(context.model, *context.opened.backend, settings.needs,
                                             context.memory.rollouts)
                             .limits,
               .sampling = {.repetition_penalty = static_cast<float>(options.repetition_penalty),
                            .temperature = static_cast<float>(options.temperature),
                            .top_k = options.top_k,
                            .top_p = static_cast<float>(options.top_p),
                            .min_p = static_cast<float>(options.min_p)},
               .max_tokens = options.max_completion_length,
               .end_ids = rollout_stop_ids(context.text, options.eos_token,
                                           context.plan.data.trains_chats)} {}

Step RolloutSource::step(std::int64_t index) {
  const std::vector<RolloutSchedule::Part> parts = schedule_.parts_of(index);
  const std::int64_t oldest = parts.front().generation;
  generations_.erase(generations_.begin(), generations_.lower_bound(oldest));
  policies_.erase(policies_.begin(), policies_.lower_bound(oldest));

  std::vector<RolloutSlice> slices;
  const std::int64_t size = settings_.shape.batch_size;
  for (const RolloutSchedule::Part& part : parts) {
    const GenerationBatch& generation = generation_at(part.generation, index);
    slices.push_back(
        {generation,
         std::span(generation.rollouts).subspan(part.first_batch * size, part.batches * size),
         part.batches});
  }
  Step result = step_of(slices);
  // As in TRL, tokens count when they are sampled, however often they are trained on.
  result.tokens = 0;
  for (const auto& [number, generation] : generations_) {
    if (generation.step != index) continue;
    for (const Rollout& rollout : generation.rollouts)
      *result.tokens += std::ssize(rollout.example.ids);
  }
  return result;
}

Step RolloutSource::held_out(std::int64_t steps) {
  const Dataset& data = context_.plan.data.held_out;
  held_out_ = {.data = &data,
               .is_held_out = true,
               .step = steps,
               .group_size = settings_.held_out_group_size};
  std::vector<std::int64_t> rows(data.examples.size());
  std::iota(rows.begin(), rows.end(), 0);
  fill(held_out_, rows, kHeldOutRolloutStream);
  const RolloutSlice all{held_out_, held_out_.rollouts, 1};
  return step_of({&all, 1});
}

void RolloutSource::save(const fs::path& checkpoint, std::int64_t steps) const {
  const std::int64_t number = schedule_.parts_of(steps).front().generation;
  if (schedule_.first_step_of(number) < steps)
    policies_.at(number).save(checkpoint / kSamplingPolicyFile);
}

void RolloutSource::restore(const fs::path& checkpoint, std::int64_t steps) {
  const std::int64_t number = schedule_.parts_of(steps).front().generation;
  if (schedule_.first_step_of(number) < steps)
    policies_.try_emplace(number, context_.adapter, checkpoint / kSamplingPolicyFile);
}

const GenerationBatch& RolloutSource::generation_at(std::int64_t number, std::int64_t index) {
  if (const auto found = generations_.find(number); found != generations_.end())
    return found->second;
  const GenerationShape& shape = settings_.shape;
  GenerationBatch generation{.data = &context_.plan.data.train,
                             .step = schedule_.first_step_of(number),
                             .group_size = shape.group_size,
                             .batches = shape.batches,
                             .is_reused = shape.is_reused()};
  const auto sample = [&] { fill(generation, schedule_.rows_of(number), number); };
  if (const auto policy = policies_.find(number); policy != policies_.end()) {
    policy->second.apply_during(context_.decoder, sample);
  } else {
    if (schedule_.parts_of(index + 1).front().generation == number)
      policies_.try_emplace(number, context_.adapter);
    sample();
  }
  return generations_.emplace(number, std::move(generation)).first->second;
}

void RolloutSource::fill(GenerationBatch& generation, std::span<const std::int64_t> rows,
                         std::int64_t stream) {
  std::vector<SamplerPrompt> prompts;
  for (std::int64_t i = 0; i < std::ssize(rows); ++i) {
    prompts.push_back({generation.data->examples[rows[i]].ids, {}});
    for (std::int64_t place = 0; place < generation.group_size; ++place)
      prompts.back().seeds.push_back(completion_seed(seed_, stream, i, place));
  }
  std::vector<SampledCompletion> completions = ranks::sample_completions(
      *context_.opened.backend, context_.decoder, context_.policy, sampler_, prompts);

  generation.rollouts.reserve(completions.size());
  for (std::int64_t i = 0; i < std::ssize(completions); ++i) {
    const std::int64_t group = i / generation.group_size;
    Rollout& rollout = generation.rollouts.emplace_back(
        rollout_of(prompts[group].ids, std::move(completions[i]), generation.step));
    rollout.sequence.example = &rollout.example;
    rollout.group = group;
    rollout.row = rows[group];
  }
  label(generation);
  add_length_metrics(generation);
}

Step RolloutSource::step_of(std::span<const RolloutSlice> slices) const {
  Step result{.metrics = mean_generation_metrics(slices)};
  if (GroupBatch batch = batch_of(slices); !batch.groups.empty())
    result.batches.push_back(std::move(batch));
  return result;
}

void RolloutSource::label(GenerationBatch& generation) {
  if (!generation.is_held_out)
    context_.reporter.rollouts(std::vector{shown(generation.rollouts.front())});
}

GroupBatch RolloutSource::batch_of(std::span<const RolloutSlice> slices) const {
  GroupBatch batch{.divisor = 0};
  for (const RolloutSlice& slice : slices) {
    for (Group& group : groups_of(slice.rollouts)) batch.groups.push_back(std::move(group));
    for (const Rollout& rollout : slice.rollouts)
      batch.divisor += static_cast<double>(rollout.loss_tokens());
  }
  return batch;
}

std::string RolloutSource::completion_text(const Rollout& rollout) const {
  const std::span<const TokenId> ids = rollout.completion();
  return context_.text.tokenizer->detokenize(ids.first(ids.size() - (rollout.is_truncated ? 0 : 1)),
                                             /*skip_special_tokens=*/true);
}

ShownRollout RolloutSource::shown(const Rollout& rollout) const {
  const std::span<const TokenId> ids = rollout.example.ids;
  return {.prompt = context_.text.tokenizer->detokenize(
              ids.first(ids.size() - rollout.completion().size()), /*skip_special_tokens=*/false),
          .completion = completion_text(rollout)};
}

}  // namespace kbit::train
