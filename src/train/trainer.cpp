#include "train/trainer.h"

#include <algorithm>
#include <cmath>
#include <tuple>
#include <utility>

#include "base/error.h"
#include "base/interrupt.h"
#include "base/log.h"
#include "base/random.h"

namespace kbit::train {
namespace {

constexpr const char* kOptimizerFile = "optimizer.safetensors";

Error cause_of_divergence(const RunState& state) {
  if (state.updates == 0) {
    return error(
               "the loss or its gradient is not finite even before the first update, so no "
               "adapter is saved")
        .cure("check the model for weights that are infinite or NaN, or try --dtype float32");
  }
  return error(
             "training has diverged: its numbers are not finite at step {}, so no adapter is saved",
             state.step)
      .cure("lower --learning-rate, or clip with --max-grad-norm");
}

Diverged diverged(const RunState& state) {
  return Diverged(cause_of_divergence(state));
}

}  // namespace

Trainer::Trainer(const TrainingPlan& plan, TrainerContext context, const Checkpoints& checkpoints,
                 RunState state)
    : plan_(plan),
      context_(std::move(context)),
      checkpoints_(checkpoints),
      state_(std::move(state)),
      first_step_(state_.step),
      first_token_(state_.tokens),
      saved_best_(state_.best_step, state_.best_loss) {}

void Trainer::restore(const fs::path& checkpoint) {
  context_.adapter.restore(checkpoint);
  context_.optimizer.restore(checkpoint / kOptimizerFile);
  context_.source.restore(checkpoint, state_.step);
  context_.decoder.prepare(context_.adapter.modules());
}

void Trainer::run() {
  try {
    const size_t entries = state_.history.size();
    evaluate_if_due();
    // The resumed checkpoint was saved before its step's evaluation, so it is saved again.
    if (state_.step > 0 && state_.history.size() > entries) save_checkpoint();
    while (state_.step < state_.max_steps && !should_stop()) {
      check_interrupt();
      advance();
      evaluate_if_due();
      if (state_.step == state_.max_steps) require_finite_ending();
      if (state_.best_step == state_.step ||
          plan_.intervals.saves(state_.step, since_saving_.seconds()))
        save_checkpoint();
    }
    if (state_.step == first_step_) require_finite_ending();
    if (state_.step < state_.max_steps) end_early();
    context_.source.finish();
  } catch (const Diverged&) {
    throw;
  } catch (const Interrupted&) {
    save_on_stopping();
    throw;
  } catch (...) {
    try {
      if (state_.step > first_step_) save_on_stopping();
    } catch (const std::exception&) {
      // A device that has failed cannot be read, and the first failure is the one to report.
    }
    throw;
  }
}

// An interrupted step has changed only the gradients, and this rank holds all other state.
void Trainer::save_on_stopping() {
  if (const std::optional<fs::path> checkpoint = save_checkpoint()) {
    log::warning("stopped after step {} of {}, and saved {}; go on with --resume-from-checkpoint",
                 state_.step, state_.max_steps, checkpoint->string());
  }
}

double Trainer::tokens_per_second() const {
  return step_seconds_ > 0 ? static_cast<double>(state_.tokens - first_token_) / step_seconds_ : 0;
}

StepLoss Trainer::evaluate(const Step& step) const {
  return evaluate_step(context_.runner, context_.adapter.modules().get(), context_.objective, step);
}

void Trainer::advance() {
  const Stopwatch clock;
  const double learning_rate = plan_.schedule.rate(state_.updates);
  Update update{state_.updates + 1, learning_rate};
  if (plan_.has_dropout) update.dropout_seed = mix_bits(plan_.seed) + state_.step;
  const StepResult result =
      take_step(context_.runner, *context_.adapter.modules(), context_.optimizer,
                context_.objective, context_.source.step(state_.step), update);
  step_seconds_ += clock.seconds();
  // The counters must agree with the parameters before the next chance of an interrupt.
  record(result, learning_rate);
  if (state_.skipped_in_a_row >= kMaxSkippedSteps) throw diverged(state_);

  const Stopwatch refreshing;
  if (result.is_applied) context_.decoder.prepare(context_.adapter.modules());
  step_seconds_ += refreshing.seconds();
}

void Trainer::record(const StepResult& result, double learning_rate) {
  state_.epoch = plan_.batches.epoch_after(++state_.step);
  state_.tokens += result.tokens;
  LogEntry values{.step = state_.step,
                  .epoch = state_.epoch,
                  .loss = result.loss,
                  .grad_norm = result.grad_norm,
                  .learning_rate = learning_rate,
                  .metrics = result.metrics};
  values.metrics.push_back({"num_tokens", static_cast<double>(state_.tokens)});
  if (result.is_applied) {
    ++state_.updates;
    state_.skipped_in_a_row = 0;
    state_.add_unlogged(values);
  } else {
    ++state_.skipped_in_a_row;
    log::warning(
        "step {} is skipped and not applied, as it is not finite: loss {:.4g}, gradient "
        "norm {:.4g}",
        state_.step, result.loss, result.grad_norm);
  }

  const double seconds_a_step = step_seconds_ / static_cast<double>(state_.step - first_step_);
  context_.reporter.step(state_, values, {tokens_per_second(), seconds_a_step});
  if (plan_.intervals.logs(state_.step) && state_.unlogged_steps > 0)
    add_to_log(state_.take_unlogged());
}

void Trainer::add_to_log(LogEntry entry) {
  state_.history.push_back(std::move(entry));
  try {
    context_.reporter.log(state_);
  } catch (const StopTraining&) {
    is_stop_requested_ = true;
  }
}

void Trainer::evaluate_if_due() {
  if (plan_.intervals.evaluates(state_.step)) log_evaluation();
}

void Trainer::log_evaluation() {
  const auto is_this_steps = [&](const LogEntry& entry) {
    return entry.eval_loss && entry.step == state_.step;
  };
  if (std::ranges::any_of(state_.history, is_this_steps)) return;
  const StepLoss held_out = evaluate(context_.source.held_out(state_.step));
  LogEntry entry{.step = state_.step,
                 .epoch = state_.epoch,
                 .eval_loss = held_out.loss,
                 .metrics = held_out.metrics,
                 .samples = context_.sample()};
  const double score = entry.metric(context_.best.name).value_or(std::nan(""));
  const bool is_best = state_.best_step == 0 ? std::isfinite(score)
                                             : context_.best.is_better(score, state_.best_loss);
  if (is_best && plan_.intervals.keeps_best(state_.step)) {
    state_.best_step = state_.step;
    state_.best_loss = score;
  }
  // Logging comes last, since the user's callback may stop the run.
  add_to_log(std::move(entry));
}

bool Trainer::should_stop() const {
  if (state_.updates == 0) return false;
  if (is_stop_requested_ || plan_.intervals.patience() == 0) return is_stop_requested_;
  const auto is_after_best = [&](const LogEntry& entry) {
    return entry.eval_loss && entry.step > state_.best_step;
  };
  return std::ranges::count_if(state_.history, is_after_best) >= plan_.intervals.patience();
}

// The current step is logged, evaluated and saved as the last step would have been.
void Trainer::end_early() {
  require_finite_ending();
  if (state_.unlogged_steps > 0) add_to_log(state_.take_unlogged());
  if (plan_.intervals.evaluates(state_.max_steps)) log_evaluation();
  if (plan_.intervals.saves(state_.max_steps, 0)) save_checkpoint();
  log::info("stopping after step {} of {}: {}", state_.step, state_.max_steps,
            is_stop_requested_ ? "the callback asked for it"
                               : fmt::format("the held-out {} has not improved since step {}",
                                             context_.best.label, state_.best_step));
}

// If the last steps were skipped, either their rows or the preceding update caused it. Evaluating
// the rows of that update tells which.
void Trainer::require_finite_ending() {
  if (state_.updates == 0 || !context_.optimizer.parameters_are_finite()) throw diverged(state_);
  if (state_.skipped_in_a_row == 0) return;
  const Step last_applied = context_.source.step(state_.step - state_.skipped_in_a_row - 1);
  if (!std::isfinite(evaluate(last_applied).loss)) throw diverged(state_);
}

std::optional<fs::path> Trainer::save_checkpoint() {
  const InterruptHold hold;
  if (!context_.optimizer.parameters_are_finite()) throw diverged(state_);
  since_saving_ = {};
  std::optional<fs::path> checkpoint;
  try {
    checkpoint = checkpoints_.save(state_.step, state_.best_step, [&](const fs::path& folder) {
      context_.save(folder);
      context_.optimizer.save(folder / kOptimizerFile);
      context_.source.save(folder, state_.step);
      state_.write(folder);
    });
    saved_best_ = {state_.best_step, state_.best_loss};
    // If the folder holds a finished adapter, its trainer_state.json describes that adapter and
    // stays.
    if (!fs::exists(checkpoints_.folder() / kAdapterConfigFile))
      state_.write_trainer_state(checkpoints_.folder());
  } catch (const std::runtime_error& failure) {
    if (checkpoint) return checkpoint;
    log::warning("{} was not saved: {}", checkpoint_name(state_.step), failure.what());
    std::tie(state_.best_step, state_.best_loss) = saved_best_;
  }
  return checkpoint;
}

}  // namespace kbit::train
