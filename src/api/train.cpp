#include "kbit/train.h"

#include <algorithm>
#include <numeric>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "api/train_output.h"
#include "api/train_settings.h"
#include "base/clock.h"
#include "base/log.h"
#include "base/strings.h"
#include "formats/weight_files.h"
#include "train/trainer.h"
#include "train/untrained_tokens.h"

namespace kbit {
namespace {

train::Course make_course(const OpenedModel& opened, const TrainOptions& options,
                          const train::ModelText& text, double learning_rate) {
  train::DataOptions sources = data_options(opened, options);
  sources.eval_files = {options.eval_data.begin(), options.eval_data.end()};
  sources.eval_fraction = options.eval_fraction;
  sources.seed = options.seed;
  train::TrainingData data = read_training_data(opened, sources, text);
  train::BatchPlan batches(data.train.lengths(),
                           {.per_device_train_batch_size = options.per_device_train_batch_size,
                            .gradient_accumulation_steps = options.gradient_accumulation_steps,
                            .num_train_epochs = options.num_train_epochs,
                            .max_steps = std::max(0, options.max_steps),
                            .shuffle = options.shuffle,
                            .packing = options.packing,
                            .max_length = sources.max_length,
                            .seed = options.seed});
  train::Schedule schedule(schedule_options(options, learning_rate), batches.steps());
  const train::Timetable timetable(options, batches, !data.held_out.examples.empty());
  return {std::move(data), std::move(batches), std::move(schedule), timetable, options.seed};
}

train::MemoryNeeds needs_of_course(const train::Course& course) {
  // No machine holds a longer pass, and the counts of one must fit an int.
  constexpr std::int64_t kMostTokens = 1 << 24;
  train::MemoryNeeds needs = needs_of(course.data);
  needs.tokens =
      std::max<int>(needs.tokens, std::min(course.batches.largest_tokens(), kMostTokens));
  needs.rows = static_cast<int>(std::min(course.batches.largest_rows(), kMostTokens));
  return needs;
}

bool has_lora_options(const TrainOptions& o) {
  const TrainOptions usual;
  return o.lora_r != usual.lora_r || o.lora_alpha != usual.lora_alpha || o.lora_dropout != 0 ||
         !o.lora_target_modules.empty() || !o.lora_modules_to_save.empty() ||
         !o.lora_rank_pattern.empty() || !o.lora_alpha_pattern.empty() || o.use_rslora ||
         o.use_dora;
}

void warn_of_untrained_tokens(const TrainingPlan& plan, const train::ModelText& text,
                              const train::TrainingData& data) {
  const ModulePlan& embedding = plan.model.modules.front();
  if (plan.adapter.adapts(embedding.spec.id)) return;
  std::vector<std::string> names;
  for (const TokenId id : train::untrained_tokens(embedding, data.special_ids)) {
    names.emplace_back(text.tokenizer->spelling(id));
  }
  if (names.empty()) return;
  const auto short_name = [](const ModulePlan& m) { return m.path.substr(m.path.rfind('.') + 1); };
  log::warning(
      "the data uses tokens that this model was never trained on, as their embeddings are zero: "
      "{}. An adapter on the layers cannot learn them; add --lora-modules-to-save {} {}, or start "
      "from a chat model",
      first_few(names), short_name(embedding), short_name(plan.model.modules.back()));
}

void warn_of_idle_schedule(const TrainOptions& options, const train::Course& course) {
  const std::int64_t steps = course.batches.steps();
  if (options.warmup_steps != 0 && options.warmup_ratio != 0)
    log::info("note: --warmup-ratio has no effect beside --warmup-steps");
  if (options.learning_rate == 0) {
    log::warning("--learning-rate is 0, so the adapter will learn nothing");
  } else if (course.schedule.warmup_steps() >= steps) {
    log::warning(
        "the warm-up takes the whole run, so the rate never reaches --learning-rate; "
        "shorten it, or train for longer");
  }
}

void warn_of_rising_loss(std::span<const LogEntry> history) {
  std::vector<double> training;
  std::vector<double> held_out;
  for (const LogEntry& entry : history)
    entry.eval_loss ? held_out.push_back(*entry.eval_loss) : training.push_back(entry.loss);
  // The training loss is of other rows each time, and so must rise further to mean anything.
  const bool is_held_out = !held_out.empty();
  const std::vector<double>& losses = is_held_out ? held_out : training;
  if (losses.empty() || losses.back() <= (is_held_out ? 1.05 : 2) * losses.front()) return;
  log::warning(
      "the {} loss rose from {:.4f} to {:.4f}, so the adapter is probably worse than "
      "what it started from; try a lower --learning-rate or fewer epochs",
      is_held_out ? "held-out" : "training", losses.front(), losses.back());
}

/// Tells the user what is about to happen.
void announce(const OpenedModel& opened, const TrainOptions& options, const TrainingPlan& plan,
              const train::Course& course, const train::Settings& settings) {
  log_warnings(plan.model);
  if (!opened.adapter_plan) {
    for (const std::string& warning : plan.adapter.warnings) log::warning("{}", warning);
  }
  if (opened.adapter && has_lora_options(options)) {
    log::warning("the options for a new adapter have no effect: {} keeps its own settings",
                 opened.adapter->name());
  }
  warn_of_idle_schedule(options, course);
  std::vector<std::string> pairs;
  for (const auto& [name, value] : settings) pairs.push_back(name + " " + value);
  log::info("settings: {}", fmt::join(pairs, "; "));
  const train::Dataset& rows = course.data.train;
  const std::vector<std::int64_t> sizes = plan.adapter.parameter_sizes();
  log::info("data: {} examples with {} tokens, {} of them trained; {} examples held out",
            rows.examples.size(), rows.tokens(), rows.trained_tokens(),
            course.data.held_out.examples.size());
  log::info("run: {} ({} an epoch, {} of warm-up) on {} parameters",
            counted(course.batches.steps(), "step"), course.batches.steps_per_epoch(),
            course.schedule.warmup_steps(), std::reduce(sizes.begin(), sizes.end()));
  log::info("memory: {}", train::describe(plan.memory));
}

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

TrainResult result_of(const train::Trainer& trainer) {
  const train::RunState& state = trainer.state();
  TrainResult result{.steps = state.step,
                     .skipped_steps = state.step - state.updates,
                     .tokens_per_second = trainer.tokens_per_second(),
                     .history = state.history};
  for (const LogEntry& entry : state.history) {
    if (entry.eval_loss) {
      result.eval_loss = entry.eval_loss;
    } else {
      result.loss = entry.loss;
    }
  }
  return result;
}

}  // namespace

TrainResult train_adapter(const std::string& model, const TrainOptions& options) {
  const Stopwatch clock;
  const train::OptimizerRecipe recipe(options);
  OpenedModel opened(model, options, Policy(options));
  const std::optional<fs::path> checkpoint = check_training_output(opened, options);
  const train::ModelText text = read_model_text(opened);
  const train::Course course = make_course(opened, options, text, recipe.learning_rate);

  const train::MemoryNeeds whole = needs_of_course(course);
  train::MemoryNeeds needs = whole;
  train::RunState state = checkpoint ? train::RunState::read(*checkpoint) : train::RunState();
  // Recomputing changes no bit, so only the split is repeated.
  if (state.pass_tokens != 0) needs.tokens = std::max(state.pass_tokens, needs.longest_row);
  // Whatever can be refused is refused before the weights are fetched.
  if (opened.needs_download()) {
    require_training_fit(TrainingPlan(opened, options, recipe, needs).memory);
  }
  opened.read_headers();
  const TrainingPlan plan(opened, options, recipe, needs);
  const train::Settings settings = settings_in_force(opened, plan, options, recipe, course.data);
  if (checkpoint) {
    state.require_settings(settings, *checkpoint);
    require_same_past(state, course, schedule_options(options, recipe.learning_rate), *checkpoint);
    log::info("resuming from {}", checkpoint->string());
    if (plan.limits.tokens < needs.tokens && plan.memory.fits()) {
      log::warning(
          "with less memory, batches are split into smaller passes than before, so the "
          "result will differ from an unbroken run's by rounding");
    }
  }
  state.settings = settings;
  state.max_steps = course.batches.steps();
  state.pass_tokens = plan.limits.tokens < whole.tokens ? plan.limits.tokens : 0;
  announce(opened, options, plan, course, settings);
  warn_of_untrained_tokens(plan, text, course.data);
  require_training_fit(plan.memory);

  const train::Checkpoints checkpoints(options.output_dir, options.save_total_limit);
  const AdapterWriter writer(opened, plan.model, options, text, course.data);
  TrainingRig rig(*opened.backend, plan, recipe, options);
  const auto save = [&](const fs::path& folder) { writer.write(rig.adapter, folder); };
  train::Trainer trainer(course,
                         {rig.decoder, rig.adapter, rig.learner, rig.optimizer, plan.limits, save},
                         checkpoints, std::move(state));
  if (checkpoint) trainer.restore(*checkpoint);
  clear_earlier_run(checkpoints, checkpoint);
  trainer.run();
  writer.publish(rig.adapter, trainer.state(), options.output_dir);

  TrainResult result = result_of(trainer);
  warn_of_rising_loss(result.history);
  result.memory = plan.memory;
  result.seconds = clock.seconds();
  return result;
}

TrainingPreview preview_training(const std::string& model, const TrainOptions& options,
                                 int examples) {
  const train::OptimizerRecipe recipe(options);
  OpenedModel opened(model, options, Policy(options));
  if (!options.output_dir.empty()) check_training_output(opened, options);
  const train::ModelText text = read_model_text(opened);
  const train::Course course = make_course(opened, options, text, recipe.learning_rate);
  if (has_weights(opened.repository) && !opened.needs_download()) opened.read_headers();
  const TrainingPlan plan(opened, options, recipe, needs_of_course(course));
  announce(opened, options, plan, course,
           settings_in_force(opened, plan, options, recipe, course.data));
  warn_of_untrained_tokens(plan, text, course.data);

  const train::Dataset& data = course.data.train;
  TrainingPreview preview{.rows = data.rows,
                          .tokens = data.tokens(),
                          .trained_tokens = data.trained_tokens(),
                          .steps = course.batches.steps(),
                          .memory = plan.memory};
  for (const train::DroppedRow& row : data.dropped) {
    preview.dropped.push_back({row.file, row.row, row.reason});
  }
  for (const train::Example& example : data.examples) {
    if (std::ssize(preview.examples) >= examples) break;
    preview.examples.push_back(
        {example.ids, example.labels, train::preview(example, *text.tokenizer)});
  }
  return preview;
}

}  // namespace kbit
