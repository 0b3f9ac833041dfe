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
/// All that a run reads.
Inputs training_inputs(const OpenedModel& opened, const TrainOptions& options);
/// Checks that the run may write to its folder, and gives the checkpoint to resume from, if any.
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

  /// Takes the disk space of the result, by having `write` make it as it is now, so that no
  /// checkpoint can use that up. Throws if there is too little.
  void reserve(const Writing& write, std::int64_t log_entries);
  /// Creates the folder of the checkpoints.
  const train::Checkpoints& start(int checkpoint_limit);
  /// `write` brings the reserved result up to date.
  void publish(const Writing& write);

 private:
  fs::path folder_;
  OutputFolder output_;
  std::optional<fs::path> resumed_;
  /// `folder_`, or its `next-run`.
  fs::path run_folder_;
  bool logs_events_;
  std::vector<fs::path> earlier_events_;
  std::optional<train::Checkpoints> checkpoints_;
};

}  // namespace kbit
