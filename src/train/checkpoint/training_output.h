// The output folder of a training run.
#pragma once

#include <functional>
#include <optional>

#include "kbit/train.h"
#include "runtime/opened_model.h"
#include "train/checkpoint/checkpoints.h"
#include "train/report/tensorboard.h"

namespace kbit {

/// Whether `path` exists and is `folder` or lies in it, after following links.
bool lies_within(const fs::path& path, const fs::path& folder);
/// Returns the paths that a run reads.
Inputs training_inputs(const OpenedModel& opened, const TrainOptions& options);
/// Checks that the run may write to its folder, and returns the checkpoint to resume from, if any.
std::optional<fs::path> check_training_output(const OpenedModel& opened,
                                              const TrainOptions& options);

/// Holds the folder's lock. An earlier run there stays whole until `publish`: meanwhile, the new
/// run's checkpoints go to the subfolder `next-run`.
class TrainingOutput {
 public:
  using Writing = std::function<void(const fs::path& folder)>;

  TrainingOutput(const OpenedModel& opened, const TrainOptions& options);
  TrainingOutput(const TrainingOutput&) = delete;
  TrainingOutput& operator=(const TrainingOutput&) = delete;
  ~TrainingOutput();

  const std::optional<fs::path>& resumed() const { return resumed_; }

  /// Reserves disk space for the result by having `write` save the untrained adapter, so that
  /// checkpoints cannot use it up. Throws if there is too little.
  void reserve(const Writing& write, std::int64_t log_entries);
  /// Creates the folder of the checkpoints.
  const train::Checkpoints& start(int checkpoint_limit);
  /// Has `write` update the reserved result, and then publishes it atomically.
  void publish(const Writing& write);

 private:
  fs::path folder_;
  OutputFolder output_;
  std::optional<fs::path> resumed_;
  /// The folder for checkpoints: `folder_`, or its `next-run`.
  fs::path run_folder_;
  bool logs_events_;
  /// The room for an entry of trainer_state.json. Methods other than SFT log many metrics.
  std::int64_t entry_bytes_;
  std::vector<fs::path> earlier_events_;
  std::optional<train::Checkpoints> checkpoints_;
};

}  // namespace kbit
