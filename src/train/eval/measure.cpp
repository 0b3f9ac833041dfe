// Measures the loss on data (`kbit eval`) and the speed of training (`kbit bench`).
#include <algorithm>
#include <cmath>

#include "base/clock.h"
#include "base/log.h"
#include "base/random.h"
#include "runtime/model_state.h"
#include "runtime/profiling.h"
#include "runtime/ranks/driver.h"
#include "text/output/output_syntax.h"
#include "train/eval/answer_scoring.h"
#include "train/eval/held_out.h"
#include "train/objectives/sft.h"
#include "train/plan.h"
#include "train/step.h"

namespace kbit {
namespace {

ModelInfo describe_for_training(const OpenedModel& opened, const LoadPlan& plan,
                                const TrainingMemory& memory, int max_length) {
  return opened.describe(plan, {.weights = memory.weights, .fitting_context = max_length});
}

EvalPrompts eval_prompts_for(const OpenedModel& opened, const RowEvalOptions& options,
                             const std::string& eos_token, const train::ModelText& text,
                             const train::Dataset& data) {
  if (options.max_answers < 0 || options.max_tokens < 0) {
    throw error("cannot give {} answers of {} tokens", options.max_answers, options.max_tokens)
        .cure("set --max-answers and --max-tokens to 1 or more");
  }
  const DecoderSpec& spec = opened.architecture.spec;
  const int max_answers = options.max_answers > 0 ? options.max_answers : 100;
  EvalPrompts eval_prompts(
      data, text, eos_token, spec,
      {options.generate ? max_answers : 0, std::min(options.max_tokens, spec.max_positions),
       options.max_num_seqs});
  if (options.generate && eval_prompts.available() == 0) {
    throw error("--generate needs prompts, but every row is trained from its start")
        .cure("give chats, or rows with a prompt and an answer");
  }
  if (options.generate && eval_prompts.available() > max_answers) {
    log::info("note: the first {} of {} answers are generated; --max-answers changes that",
              max_answers, eval_prompts.available());
  }
  return eval_prompts;
}

RowEvaluation evaluate_on(OpenedModel& opened, const RowEvalOptions& options) {
  train::DataOptions sources = data_options(opened, options);
  sources.is_only_scored = true;
  if (options.held_out) narrow_to_held_out(opened, options, sources);
  const train::ModelText text = read_model_text(opened);
  const train::TrainingData data = read_training_data(opened, sources, text);
  const EvalPrompts eval_prompts =
      eval_prompts_for(opened, options, sources.eos_token, text, data.train);
  opened.start_ranks();
  opened.read_headers();
  const LoadPlan plan = plan_for_training(opened);
  log_warnings(plan);

  train::MemoryNeeds needs = needs_of(data);
  needs.tokens = std::max(needs.tokens, options.max_num_batched_tokens);
  needs.rows = std::max(1, options.max_num_seqs);
  needs.adapter = opened.adapter_plan ? opened.adapter_plan->resident_bytes() : 0;
  // A forward pass without a tape needs no more memory than one that checkpoints every layer.
  needs.checkpointed_layers = plan.spec.layers.size();
  Backend& backend = *opened.backend;
  needs.eval_kv_cache = eval_prompts.bytes(backend, plan.spec, plan.compute);
  const TrainingMemory memory = train::plan_training_memory(plan, backend, needs, opened.budget());
  require_training_fit(memory);

  const train::MicroBatchLimits limits{memory.pass_tokens, needs.rows};
  const std::unique_ptr<Decoder> decoder = opened.load_decoder(plan, backend);
  RowEvaluation result;
  result.rows = data.train.rows - std::ssize(data.train.dropped);
  result.tokens = data.train.trained_tokens();
  result.prompts = eval_prompts.prompts();
  result.references = eval_prompts.references();
  result.model = describe_for_training(opened, plan, memory, sources.max_length);
  const auto* syntax = text.chat ? text::detect_tool_syntax(*text.chat) : nullptr;
  const auto measure = [&](const std::shared_ptr<const Adapter>& modules) {
    const auto runner = ranks::make_micro_batch_runner(backend, *decoder, plan.compute, limits);
    const auto [loss, accuracy] = train::mean_score(*runner, modules.get(), data.train.examples);
    RowScore side{loss, accuracy, eval_prompts.answer(backend, *decoder, plan.compute, modules)};
    for (size_t i = 0; i < side.answers.size(); ++i)
      train::score_answer(side.answers[i], result.references[i], syntax, side.score);
    return side;
  };
  std::shared_ptr<const Adapter> adapter;
  if (opened.adapter_plan) {
    result.base = measure(nullptr);
    adapter = load_frozen_adapter(*opened.adapter_plan, plan, backend, *decoder)->modules;
  }
  static_cast<RowScore&>(result) = measure(adapter);
  if (!std::isfinite(result.loss)) throw not_finite_error();
  return result;
}

}  // namespace

RowEvaluation evaluate_rows(const std::string& model, const RowEvalOptions& options) {
  OpenedModel opened(model, options, QuantPolicy(options));
  return evaluate_on(opened, options);
}

RowEvaluation evaluate_rows(Model& model, RowEvalOptions options) {
  const EngineCall call(model);
  OpenedModel opened = call.reopened(options);
  return evaluate_on(opened, options);
}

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
                      .model = describe_for_training(opened, plan.model, plan.memory, length)};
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
