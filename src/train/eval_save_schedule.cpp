#include "train/eval_save_schedule.h"

#include <algorithm>
#include <cmath>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/log.h"
#include "base/strings.h"

namespace kbit::train {
namespace {

/// Returns an interval in steps, or 0 for never. `usual` applies if no number of steps is given.
std::int64_t interval_of(std::string_view name, const Cadence& cadence, std::int64_t usual,
                         const BatchPlan& batches) {
  const double steps = cadence.steps;
  if (!(steps >= 0) || (steps > 1 && steps != std::floor(steps))) {
    throw error("--{}-steps is {}", name, steps)
        .cure("give a whole number, or a fraction of the run below 1");
  }
  if (cadence.strategy == "no" || cadence.strategy == "epoch") {
    if (steps > 0) {
      log::info("note: --{0}-steps has no effect with --{0}-strategy {1}", name, cadence.strategy);
    }
    return cadence.strategy == "no" ? 0 : batches.steps_per_epoch();
  }
  if (!cadence.strategy.empty() && cadence.strategy != "steps") {
    throw error("--{}-strategy is '{}'", name, cadence.strategy).cure("use steps, epoch or no");
  }
  if (steps == 0) return usual;
  const auto all = static_cast<double>(batches.steps());
  return static_cast<std::int64_t>(steps < 1 ? std::ceil(steps * all) : std::min(steps, all));
}

}  // namespace

EvalSaveSchedule::EvalSaveSchedule(const TrainOptions& options, const BatchPlan& batches,
                                   bool has_held_out)
    : last_step_(batches.steps()),
      logs_first_step_(options.logging_first_step),
      patience_(options.early_stopping_patience),
      needs_best_(options.load_best_model_at_end || patience_ > 0) {
  logging_ = interval_of("logging", options.logging, last_step_ <= 100 ? 1 : 10, batches);
  // The last step is always logged, since the result has its loss.
  if (logging_ == 0) logging_ = last_step_;

  const Cadence& eval = options.eval;
  evaluating_ = interval_of("eval", eval,
                            eval.strategy.empty() ? batches.steps_per_epoch() : logging_, batches);
  if (!has_held_out) {
    if (evaluating_ > 0 && (!eval.strategy.empty() || eval.steps > 0)) {
      log::warning(
          "nothing is evaluated, since no rows are held out; give --eval-data or "
          "--eval-fraction");
    }
    evaluating_ = 0;
  } else if (evaluating_ == 0) {
    log::warning("the rows that are held out are not scored with --eval-strategy no");
  }

  saving_ = interval_of("save", options.save, last_step_, batches);
  saves_by_the_clock_ = saving_ > 0 && options.save.steps == 0 && options.save.strategy != "epoch";
  // Timed checkpoints only guard against a crash, and keeping days of them would fill the disk.
  checkpoint_limit_ = options.save_total_limit.value_or(saves_by_the_clock_ ? 2 : 0);
  if (needs_best_ && (evaluating_ == 0 || saving_ == 0)) {
    throw error("{} needs held-out rows that are scored, and checkpoints",
                patience_ > 0 ? spell_options("--early-stopping-patience")
                              : spell_options("--load-best-model-at-end"))
        .cure("give --eval-data or --eval-fraction, and no strategy of 'no'");
  }
  if (patience_ < 0)
    throw error("--early-stopping-patience is {}", patience_).cure("give 1 or more");
  // The evaluations before the first step and after the last cannot stop the run.
  if (patience_ > 0 && evaluations() - 2 <= patience_) {
    log::warning(
        "--early-stopping-patience {} cannot stop a run with only {} after its start; lower "
        "--eval-steps",
        patience_, counted(evaluations() - 1, "evaluation"));
  }
}

bool EvalSaveSchedule::is_due(std::int64_t step, std::int64_t interval) const {
  return interval > 0 && (step % interval == 0 || step == last_step_);
}

bool EvalSaveSchedule::logs(std::int64_t step) const {
  return is_due(step, logging_) || (logs_first_step_ && step == 1);
}

bool EvalSaveSchedule::evaluates(std::int64_t step) const {
  return is_due(step, evaluating_);
}

bool EvalSaveSchedule::keeps_best(std::int64_t step) const {
  return step > 0 && (needs_best_ || saves_by_the_clock_ || is_due(step, saving_));
}

std::int64_t EvalSaveSchedule::evaluations() const {
  return evaluating_ > 0 ? 1 + divide_up(last_step_, evaluating_) : 0;
}

bool EvalSaveSchedule::saves(std::int64_t step, double seconds_since_saving) const {
  constexpr double kTenMinutes = 600;
  return is_due(step, saving_) || (saves_by_the_clock_ && seconds_since_saving >= kTenMinutes);
}

}  // namespace kbit::train
