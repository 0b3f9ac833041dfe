// The training loop.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <utility>

#include "base/clock.h"
#include "train/checkpoint/checkpoints.h"
#include "train/checkpoint/run_state.h"
#include "train/objective.h"
#include "train/report/methods.h"
#include "train/report/reporter.h"
#include "train/step.h"
#include "train/training_plan.h"

namespace kbit::train {

/// The model that the trainer updates, and the callbacks that it makes.
struct TrainerContext {
  Decoder& decoder;
  PeftAdapter& adapter;
  MicroBatchRunner& runner;
  Optimizer& optimizer;
  const Objective& objective;
  BatchSource& source;
  /// Writes the adapter into a folder, with whatever else it needs to be used.
  std::function<void(const fs::path&)> save;
  /// Generates answers to some held-out prompts.
  std::function<std::vector<std::string>()> sample;
  Reporter& reporter;
  /// The held-out metric that decides which checkpoint is the best.
  LeadMetric best;
};

class Trainer {
 public:
  /// The run ends after this many consecutive steps whose loss or gradient is not finite.
  static constexpr int kMaxSkippedSteps = 3;

  Trainer(const TrainingPlan& plan, TrainerContext context, const Checkpoints& checkpoints,
          RunState state);

  /// Loads the adapter and the optimizer state from the checkpoint that `state` came from.
  void restore(const fs::path& checkpoint);
  /// Runs the remaining steps, and saves a checkpoint if anything stops it early. It throws an
  /// Error rather than return or save an adapter that is not finite.
  void run();

  const RunState& state() const { return state_; }
  double tokens_per_second() const;

 private:
  StepLoss evaluate(const Step& step) const;
  void advance();
  void record(const StepResult& result, double learning_rate);
  void add_to_log(LogEntry entry);
  void evaluate_if_due();
  void log_evaluation();
  /// Whether the callback or early stopping has ended the run.
  bool should_stop() const;
  void end_early();
  void require_finite_ending();
  /// Returns nothing if the write fails. The run goes on, since the final adapter may still fit.
  std::optional<fs::path> save_checkpoint();
  void save_on_stopping();

  const TrainingPlan& plan_;
  TrainerContext context_;
  const Checkpoints& checkpoints_;
  RunState state_;

  // These cover only the steps since this process started or resumed the run.
  std::int64_t first_step_;
  std::int64_t first_token_;
  double step_seconds_ = 0;
  bool is_stop_requested_ = false;
  Stopwatch since_saving_;
  /// The best step and loss among the checkpoints that exist.
  std::pair<std::int64_t, double> saved_best_;
};

}  // namespace kbit::train
