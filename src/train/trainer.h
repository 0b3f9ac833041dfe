// The training loop.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <utility>

#include "base/clock.h"
#include "train/checkpoint/checkpoints.h"
#include "train/checkpoint/run_state.h"
#include "train/data/dataset.h"
#include "train/eval_save_schedule.h"
#include "train/optim/lr_schedule.h"
#include "train/step.h"

namespace kbit::train {

/// What a run does, which is known before any weights are read.
struct TrainingPlan {
  TrainingData data;
  BatchPlan batches;
  LrSchedule schedule;
  EvalSaveSchedule intervals;
  std::uint64_t seed;
};

/// What it is done to.
struct TrainerContext {
  Decoder& decoder;
  PeftAdapter& adapter;
  MicroBatchRunner& runner;
  Optimizer& optimizer;
  MicroBatchLimits limits;
  /// Writes the adapter into a folder, with whatever else it needs to be used.
  std::function<void(const fs::path&)> save;
  /// Answers some held-out prompts.
  std::function<std::vector<std::string>()> sample;
  /// Is told of each new entry of the log.
  std::function<void(const LogEntry&)> report;
};

class Trainer {
 public:
  /// So many steps in a row that are not finite end the run.
  static constexpr int kMaxSkippedSteps = 3;

  Trainer(const TrainingPlan& plan, TrainerContext context, const Checkpoints& checkpoints,
          RunState state);

  /// Takes the adapter and the optimizer's state from the checkpoint that `state` came from.
  void restore(const fs::path& checkpoint);
  /// Takes the steps that are left. Whatever stops it, it first saves a checkpoint. It throws an
  /// Error rather than return or save an adapter that is not finite.
  void run();

  const RunState& state() const { return state_; }
  double tokens_per_second() const;

 private:
  std::vector<MicroBatch> micro_batches_at(std::int64_t step) const;
  void advance();
  void record(const StepResult& result, double learning_rate);
  void add_to_log(LogEntry entry);
  void evaluate_if_due();
  void require_finite_ending();
  /// Gives nothing if it cannot be written, which does not end the run: the adapter may still fit.
  std::optional<fs::path> save_checkpoint();
  void save_on_stopping();
  std::string progress_line(double loss, double accuracy, double learning_rate) const;

  const TrainingPlan& plan_;
  TrainerContext context_;
  const Checkpoints& checkpoints_;
  RunState state_;

  // Of this process alone.
  std::int64_t first_step_;
  std::int64_t first_token_;
  double step_seconds_ = 0;
  Stopwatch since_saving_;
  /// The best step and loss among the checkpoints that exist.
  std::pair<std::int64_t, double> saved_best_;
};

}  // namespace kbit::train
