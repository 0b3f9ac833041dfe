// The loss and the speed of training, without keeping an adapter.
#include <algorithm>
#include <cmath>

#include "api/state.h"
#include "api/train_plan.h"
#include "base/clock.h"
#include "base/log.h"
#include "base/machine.h"
#include "base/random.h"
#include "model/loader.h"
#include "train/step.h"

namespace kbit {
namespace {

ModelInfo describe_trainee(const OpenedModel& opened, const LoadPlan& plan,
                           const TrainingMemory& memory, int max_length) {
  return opened.describe(plan, {.weights = memory.weights, .fitting_context = max_length});
}

}  // namespace

RowEvaluation evaluate_rows(const std::string& model, const RowOptions& options) {
  OpenedModel opened(model, options, Policy(options));
  const train::TrainingData data =
      read_training_data(opened, data_options(opened, options), read_model_text(opened));
  opened.read_headers();
  const LoadPlan plan = plan_for_training(opened);
  log_warnings(plan);

  train::MemoryNeeds needs = needs_of(data);
  needs.tokens = std::max(needs.tokens, options.max_num_batched_tokens);
  needs.rows = std::max(1, options.max_num_seqs);
  needs.adapter = opened.adapter_plan ? opened.adapter_plan->resident_bytes() : 0;
  // A pass that keeps nothing takes no more than one that recomputes everything.
  needs.recomputed_layers = plan.spec.layers.size();
  Backend& backend = *opened.backend;
  const TrainingMemory memory =
      train::plan_training_memory(plan, backend, needs, memory_budget(options.max_memory));
  require_training_fit(memory);

  const train::PassLimits limits{memory.pass_tokens, needs.rows};
  Decoder decoder(plan.spec, load_parameters(plan, backend), std::make_shared<SingleRank>());
  train::Learner learner(backend, decoder, plan.compute, limits);
  RowEvaluation result{.tokens = data.train.trained_tokens(),
                       .loss = train::mean_loss(learner, data.train.examples, limits),
                       .model = describe_trainee(opened, plan, memory, row_limit(opened, options))};
  if (opened.adapter_plan) {
    decoder.use(
        PeftAdapter(*opened.adapter_plan, plan, backend, /*is_trained=*/false, 0).modules());
    result.base_loss = result.loss;
    result.loss = train::mean_loss(learner, data.train.examples, limits);
  }
  if (!std::isfinite(result.loss)) throw not_finite_error();
  return result;
}

TrainingSpeed bench_training(const std::string& model, const TrainOptions& options,
                             int repetitions) {
  const train::OptimizerRecipe recipe(options);
  OpenedModel opened(model, options, Policy(options));
  const int length = row_limit(opened, options);
  const int rows = options.per_device_train_batch_size;
  if (rows < 1 || length < 2 || repetitions < 1 || std::int64_t{rows} * length > 1 << 24) {
    throw error("cannot time {} steps on {} rows of {} tokens", repetitions, rows, length)
        .cure("give rows of 2 tokens or more, and under 16 million tokens in all");
  }
  opened.read_headers();
  const TrainingPlan plan(opened, options, recipe,
                          {.tokens = rows * length, .rows = rows, .longest_row = length});
  log_warnings(plan.model);
  log::info("memory: {}", train::describe(plan.memory));
  require_training_fit(plan.memory);
  TrainingRig rig(*opened.backend, plan, recipe, options);

  Random random(options.seed);
  std::vector<train::Example> examples(rows);
  train::MicroBatch batch;
  for (train::Example& example : examples) {
    example.ids.resize(length);
    for (TokenId& id : example.ids)
      id = static_cast<TokenId>(random.below(plan.model.spec.vocab_size));
    example.labels = example.ids;
    example.labels.front() = train::kUntrained;
    batch.push_back(std::ssize(batch));
  }
  const std::vector<train::PassRows> passes = train::passes_of({&batch, 1}, examples, plan.limits);

  TrainingSpeed speed{.memory = plan.memory,
                      .model = describe_trainee(opened, plan.model, plan.memory, length)};
  // The first step is not timed, since it touches the memory for the first time.
  for (int step = 0; step <= repetitions; ++step) {
    const Stopwatch clock;
    const train::StepResult result = train::take_step(rig.learner, rig.optimizer, passes, step + 1,
                                                      recipe.learning_rate, random.bits());
    if (!result.is_applied) throw not_finite_error();
    rig.decoder.refresh();
    if (step > 0) speed.tokens_per_second.push_back(rows * length / clock.seconds());
  }
  return speed;
}

}  // namespace kbit
