// A training run from start to end: plan, resume, train, and publish the adapter.

#include <algorithm>

#include <fmt/ranges.h>

#include "base/clock.h"
#include "base/interrupt.h"
#include "base/log.h"
#include "kbit/train.h"
#include "runtime/model_state.h"
#include "train/checkpoint/adapter_writer.h"
#include "train/checkpoint/training_output.h"
#include "train/eval/held_out.h"
#include "train/eval/held_out_metric.h"
#include "train/report/summary.h"
#include "train/settings.h"

namespace kbit {
namespace {

/// A resumed run may be made longer or shorter, if its past learning rates stay the same.
void require_same_lr_history(const train::RunState& state, const train::TrainingPlan& plan,
                             const train::LrScheduleOptions& options, const fs::path& checkpoint) {
  const train::LrSchedule before(options, state.max_steps);
  bool is_same = state.step <= plan.batches.steps();
  for (std::int64_t update = 0; is_same && update < state.updates; ++update) {
    is_same = before.rate(update) == plan.schedule.rate(update);
  }
  if (is_same) return;
  throw error("{} is step {} of {}, and a run of {} steps would not have passed through it",
              checkpoint.string(), state.step, state.max_steps, plan.batches.steps())
      .cure(
          "resume with the same --max-steps or --num-train-epochs, or start a new run from it "
          "with --adapter");
}

void require_same_base(const AdapterBase& first, const OpenedModel& opened, const LoadPlan& model,
                       const fs::path& checkpoint) {
  const std::vector<std::string> changes =
      first.fingerprint.changes_in(opened.as_base(model).fingerprint, opened.repository);
  if (changes.empty()) return;
  throw error("{} has changed since {} was saved: {}", opened.repository.name(),
              checkpoint.string(), fmt::join(changes, "; "))
      .cure("restore it, or start a new run from the checkpoint with --adapter");
}

/// Loads the best checkpoint into `adapter` if possible, and returns the step that it then holds.
std::int64_t restore_best(PeftAdapter& adapter, const train::RunState& state,
                          const fs::path& run_folder, const std::optional<fs::path>& resumed) {
  if (state.best_step == 0 || state.best_step == state.step) return state.step;
  const std::string name = train::checkpoint_name(state.best_step);
  fs::path best = run_folder / name;
  if (resumed && !fs::exists(best)) best = *resumed / ".." / name;
  if (const std::optional<std::string> fault = train::checkpoint_fault(best)) {
    log::warning("the best checkpoint, {}, cannot be used ({}), so the last adapter is written",
                 name, *fault);
    return state.step;
  }
  adapter.restore(best);
  return state.best_step;
}

TrainResult result_of(const train::Trainer& trainer, std::int64_t adapter_step) {
  const train::RunState& state = trainer.state();
  TrainResult result{.steps = state.step,
                     .skipped_steps = state.step - state.updates,
                     .adapter_step = adapter_step,
                     .tokens_per_second = trainer.tokens_per_second(),
                     .history = state.history};
  bool has_loss = false;
  for (const LogEntry& entry : state.history) {
    if (entry.eval_loss) {
      if (entry.step <= adapter_step) result.eval_loss = entry.eval_loss;
    } else if (!std::exchange(has_loss, true) || entry.step <= adapter_step) {
      result.loss = entry.loss;
    }
  }
  return result;
}

TrainResult train_on(OpenedModel& opened, const TrainOptions& given) {
  const Stopwatch clock;
  const train::MethodInfo& info = train::method_info(given.method);
  const train::OptimizerConfig optimizer_config(given, info.learning_rate);
  opened.data_parallel_size = given.data_parallel_size;
  TrainingOutput output(opened, given);
  train::Reporter reporter(given, info.name, opened.repository.absolute_name());
  const std::optional<fs::path>& checkpoint = output.resumed();
  const AdapterBase first_base =
      checkpoint ? AdapterBase::read(Repository::open(*checkpoint)) : AdapterBase();
  opened.round_as(first_base);
  train::RunState state = checkpoint ? train::RunState::read(*checkpoint) : train::RunState();
  const TrainOptions options = options_in_force(opened, given, state);
  const std::unique_ptr<train::Method> method = info.make(options);
  const train::ModelText text = read_model_text(opened);
  const train::TrainingPlan plan = make_training_plan(opened, options, *method, text,
                                                      optimizer_config.learning_rate, state.compat);
  check_held_out_file(opened, options, plan.data);
  const EvalPrompts samples = make_eval_prompts(opened, options, text, plan);
  const train::HeldOutMetric metric(opened, options, text, plan.data.held_out);
  opened.start_ranks();

  const train::MemoryNeeds whole = metric.with_needs(needs_of_plan(opened, *method, plan, samples));
  train::MemoryNeeds needs = whole;
  // Activation checkpointing changes no bit, so only the micro-batch size has to be kept.
  if (state.pass_tokens != 0) needs.tokens = std::max(state.pass_tokens, needs.longest_row);
  // The plan is checked before the weights are downloaded.
  if (opened.needs_download() || method->needs_download()) {
    require_training_fit(ResourcePlan(opened, options, optimizer_config, needs).memory);
  }
  opened.read_headers();
  method->read_headers(opened);
  const ResourcePlan resources(opened, options, optimizer_config, needs,
                               tokens_to_train(opened, options, text, plan.data, checkpoint));
  const train::Settings settings =
      settings_in_force(opened, resources, options, *method, optimizer_config, plan.data);
  if (checkpoint) {
    state.require_settings(settings, *checkpoint);
    require_same_base(first_base, opened, resources.model, *checkpoint);
    require_same_lr_history(state, plan, schedule_options(options, optimizer_config.learning_rate),
                            *checkpoint);
    log::info("resuming from {}", checkpoint->string());
    if (state.compat == train::CompatVersion::v1 && plan.data.held_out.rows > 0) {
      log::warning(
          "checkpoints from an earlier kbit hold sample answers in their trainer_state.json, so "
          "remove those before you publish the folder");
    }
    if (resources.limits.tokens < needs.tokens && resources.memory.fits()) {
      log::warning(
          "with less memory, batches are split into smaller micro-batches than before, so the "
          "result will differ from an unbroken run's by rounding");
    }
  }
  state.settings = settings;
  state.max_steps = plan.batches.steps();
  state.pass_tokens = resources.limits.tokens < whole.tokens ? resources.limits.tokens : 0;
  log_plan(opened, options, resources, text, plan, info.name);
  require_training_fit(resources.memory);

  const train::Checkpoints& checkpoints = output.start(plan.intervals.checkpoint_limit());
  const AdapterWriter writer(opened, resources.model, options, text, plan.data, settings);
  TrainableModel trainable(opened, resources, optimizer_config, options);
  const auto save = [&](const fs::path& folder) { writer.write(trainable.adapter, folder); };
  const auto sample = [&] {
    return samples.answer(*opened.backend, *trainable.decoder, resources.model.compute,
                          trainable.adapter.modules());
  };
  output.reserve([&](const fs::path& folder) { writer.write_whole(trainable.adapter, folder); },
                 plan.batches.steps());
  save_held_out_rows(opened, options, plan.data);
  reporter.start(state, text, samples.prompts(), samples.references());
  const std::unique_ptr<train::Objective> objective = method->objective();
  const std::unique_ptr<train::BatchSource> source = method->batch_source(
      {opened, resources.model, text, plan, *trainable.decoder, *trainable.runner,
       trainable.adapter.modules(), trainable.reference.get(), reporter, trainable.adapter,
       resources.memory});
  train::Trainer trainer(
      plan,
      {*trainable.decoder, trainable.adapter, *trainable.runner, trainable.optimizer, *objective,
       *source, save, sample, reporter, train::method_report(info.name).best},
      checkpoints, std::move(state));
  if (checkpoint) trainer.restore(*checkpoint);
  trainer.run();

  // The work is done, and only saving it is left.
  std::optional<InterruptHold> hold(std::in_place);
  const std::int64_t step =
      plan.intervals.ends_with_best()
          ? restore_best(trainable.adapter, trainer.state(), checkpoints.folder(), checkpoint)
          : trainer.state().step;
  output.publish([&](const fs::path& folder) {
    writer.finish(trainable.adapter, trainer.state(), folder,
                  {.method = std::string(info.name), .command = options.command, .step = step});
  });
  hold.reset();
  TrainResult result = result_of(trainer, step);
  result.memory = resources.memory;
  result.stopped_early = result.steps < plan.batches.steps();
  metric.measure(*trainable.decoder, resources.model.compute, trainable.adapter.modules(), result);
  result.seconds = clock.seconds();
  reporter.finish(trainer.state(), result);
  return result;
}

}  // namespace

TrainResult train_adapter(const std::string& model, const TrainOptions& options) {
  OpenedModel opened(model, options, QuantPolicy(options));
  return train_on(opened, options);
}

TrainResult train_adapter(Model& model, TrainOptions options) {
  const EngineCall call(model);
  OpenedModel opened = call.reopened(options);
  // However the run ends, the back end releases the memory of its activations.
  const auto shrink = [](Backend* backend) { backend->release_unused_memory(); };
  const std::unique_ptr<Backend, decltype(shrink)> at_end(opened.backend.get());
  return train_on(opened, options);
}

}  // namespace kbit
