// Measures the speed of training (`kbit bench --train`).

#include "base/clock.h"
#include "base/log.h"
#include "base/random.h"
#include "runtime/model_state.h"
#include "runtime/profiling.h"
#include "train/objectives/sft.h"
#include "train/plan.h"
#include "train/step.h"

namespace kbit {

TrainingSpeed bench_training(const std::string& model, const TrainOptions& options, int repetitions,
                             bool profile) {
  const train::OptimizerConfig optimizer_config(options);
  OpenedModel opened(model, options, QuantPolicy(options));
  opened.require_language_model("be benchmarked");
  const int length = resolve_max_length(opened, options);
  const int rows = options.per_device_train_batch_size;
  if (rows < 1 || repetitions < 1) {
    throw error("cannot time {} steps on {} rows", repetitions, rows)
        .cure("set --repetitions and --batch to 1 or more");
  }
  if (length < 2 || std::int64_t{rows} * length > 1 << 24) {
    throw error("cannot time steps on {} rows of {} tokens", rows, length)
        .cure("set --prompt-tokens to 2 or more, and keep --batch times that under 16 million");
  }
  opened.data_parallel_size = options.data_parallel_size;
  opened.start_ranks();
  opened.read_headers();
  const ResourcePlan plan(opened, options, optimizer_config,
                          {.tokens = rows * length, .rows = rows, .longest_row = length});
  log_warnings(plan.model);
  log::info("memory: {}", train::describe(plan.memory));
  require_training_fit(plan.memory);
  TrainableModel trainable(opened, plan, optimizer_config, options);

  Random random(options.seed);
  std::vector<train::Example> examples(rows);
  train::BatchIndices batch;
  for (train::Example& example : examples) {
    example.ids.resize(length);
    for (TokenId& id : example.ids)
      id = static_cast<TokenId>(random.below(plan.model.spec.vocab_size));
    example.trained.assign(length, true);
    example.trained.front() = false;
    batch.push_back(std::ssize(batch));
  }
  const train::Step step = train::sft_step(examples, {&batch, 1});

  TrainingSpeed speed{.memory = plan.memory,
                      .model = opened.describe(
                          plan.model, {.weights = plan.memory.weights, .fitting_context = length})};
  for (const ModulePlan& module : plan.model.modules) {
    if (module.spec.kind != ModuleKind::linear) continue;
    speed.operations_per_token += 4 * module.spec.active_fraction() *
                                  static_cast<double>(module.spec.rows * module.spec.cols);
  }
  int steps = 0;
  const auto time_step = [&] {
    const Stopwatch clock;
    const train::StepResult result = train::take_step(
        *trainable.runner, *trainable.adapter.modules(), trainable.optimizer, train::SftObjective(),
        step, {++steps, optimizer_config.learning_rate, random.bits()});
    if (!result.is_applied) throw not_finite_error();
    trainable.decoder->prepare(trainable.adapter.modules());
    opened.backend->wait();
    return rows * length / clock.seconds();
  };
  // The first step is not timed, since it touches the memory for the first time.
  time_step();
  for (int i = 0; i < repetitions; ++i) speed.tokens_per_second.push_back(time_step());
  speed.dot_operations_per_second = opened.backend->measure_dot_rate();
  if (profile) {
    ScopedProfile profiling(*opened.backend);
    time_step();
    speed.profile = profiling.breakdown();
  }
  return speed;
}

}  // namespace kbit
