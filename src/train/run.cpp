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
#include "train/report/run_log.h"
#include "train/report/tensorboard.h"
#include "train/settings.h"

namespace kbit {
namespace {

/// A run may be made longer or shorter, as long as its past stays what it would have been.
void require_same_past(const train::RunState& state, const train::Course& course,
                       const train::ScheduleOptions& options, const fs::path& checkpoint) {
  const train::Schedule before(options, state.max_steps);
  bool is_same = state.step <= course.batches.steps();
  for (std::int64_t update = 0; is_same && update < state.updates; ++update) {
    is_same = before.rate(update) == course.schedule.rate(update);
  }
  if (is_same) return;
  throw error("{} is step {} of {}, and a run of {} steps would not have passed through it",
              checkpoint.string(), state.step, state.max_steps, course.batches.steps())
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

/// Gives the step that `adapter` is then of.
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
  const train::OptimizerRecipe recipe(given);
  opened.data_parallel_size = given.data_parallel_size;
  TrainingOutput output(opened, given);
  const std::optional<fs::path>& checkpoint = output.resumed();
  const AdapterBase first_base =
      checkpoint ? AdapterBase::read(Repository::open(*checkpoint)) : AdapterBase();
  opened.round_as(first_base);
  train::RunState state = checkpoint ? train::RunState::read(*checkpoint) : train::RunState();
  const TrainOptions options = as_first_understood(given, state);
  const train::ModelText text = read_model_text(opened);
  const train::Course course =
      make_course(opened, options, text, recipe.learning_rate, state.rules);
  check_held_out_file(opened, options, course.data);
  const Questions samples = sample_questions(opened, options, text, course);
  opened.start_ranks();

  const train::MemoryNeeds whole = needs_of_course(opened, course, samples);
  train::MemoryNeeds needs = whole;
  // Recomputing changes no bit, so only the split is repeated.
  if (state.pass_tokens != 0) needs.tokens = std::max(state.pass_tokens, needs.longest_row);
  // Whatever can be refused is refused before the weights are fetched.
  if (opened.needs_download()) {
    require_training_fit(TrainingPlan(opened, options, recipe, needs).memory);
  }
  opened.read_headers();
  const TrainingPlan plan(opened, options, recipe, needs,
                          tokens_to_train(opened, options, text, course.data, checkpoint));
  const train::Settings settings = settings_in_force(opened, plan, options, recipe, course.data);
  if (checkpoint) {
    state.require_settings(settings, *checkpoint);
    require_same_base(first_base, opened, plan.model, *checkpoint);
    require_same_past(state, course, schedule_options(options, recipe.learning_rate), *checkpoint);
    log::info("resuming from {}", checkpoint->string());
    if (state.rules == train::Rules::v1 && course.data.held_out.rows > 0) {
      log::warning(
          "checkpoints from an earlier kbit hold sample answers in their trainer_state.json, so "
          "remove those before you publish the folder");
    }
    if (plan.limits.tokens < needs.tokens && plan.memory.fits()) {
      log::warning(
          "with less memory, batches are split into smaller passes than before, so the "
          "result will differ from an unbroken run's by rounding");
    }
  }
  state.settings = settings;
  state.max_steps = course.batches.steps();
  state.pass_tokens = plan.limits.tokens < whole.tokens ? plan.limits.tokens : 0;
  announce(opened, options, plan, text, course, settings);
  require_training_fit(plan.memory);

  const train::Checkpoints& checkpoints = output.start(course.timetable.checkpoint_limit());
  const AdapterWriter writer(opened, plan.model, options, text, course.data, settings);
  TrainingRig rig(opened, plan, recipe, options);
  std::optional<train::EventFile> events;
  const auto save = [&](const fs::path& folder) { writer.write(rig.adapter, folder); };
  const auto sample = [&] {
    std::vector<std::string> answers =
        samples.answer(*opened.backend, *rig.decoder, plan.model.compute, rig.adapter.modules());
    log_samples("answer", answers);
    return answers;
  };
  const auto report = [&](const LogEntry& entry) {
    if (events) events->add(entry);
    if (options.on_log) options.on_log(entry);
  };
  train::Trainer trainer(
      course,
      {*rig.decoder, rig.adapter, *rig.learner, rig.optimizer, plan.limits, save, sample, report},
      checkpoints, std::move(state));
  if (checkpoint) trainer.restore(*checkpoint);
  output.reserve([&](const fs::path& folder) { writer.write_whole(rig.adapter, folder); },
                 course.batches.steps());
  save_held_out_rows(opened, options, course.data);
  if (options.report_to == "tensorboard") {
    events.emplace(options.output_dir);
    for (const LogEntry& entry : trainer.state().history) events->add(entry);
  }
  log_samples("held-out prompt", samples.prompts());
  log_samples("the data's answer", samples.references());
  trainer.run();

  // The work is done, and only saving it is left.
  const InterruptHold hold;
  const std::int64_t step =
      options.load_best_model_at_end
          ? restore_best(rig.adapter, trainer.state(), checkpoints.folder(), checkpoint)
          : trainer.state().step;
  output.publish([&](const fs::path& folder) {
    writer.finish(rig.adapter, trainer.state(), folder, {.command = options.command, .step = step});
  });
  TrainResult result = result_of(trainer, step);
  judge_result(result, trainer.state());
  result.memory = plan.memory;
  result.seconds = clock.seconds();
  return result;
}

}  // namespace

TrainResult train_adapter(const std::string& model, const TrainOptions& options) {
  OpenedModel opened(model, options, QuantPolicy(options));
  return train_on(opened, options);
}

TrainResult train_adapter(Model& model, TrainOptions options) {
  const EngineCall call(model);
  OpenedModel opened = call.reopened();
  static_cast<LoadOptions&>(options) = opened.options;
  // However the run ends, the model does not keep the room of its activations.
  const auto shrink = [](Backend* backend) { backend->release_unused_memory(); };
  const std::unique_ptr<Backend, decltype(shrink)> at_end(opened.backend.get());
  return train_on(opened, options);
}

}  // namespace kbit
