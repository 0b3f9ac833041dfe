// The progress of a run. With the adapter and the optimizer state, it is all that resuming needs:
// batches, learning rates and dropout are functions of the settings and of these counters.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "base/files.h"
#include "kbit/train.h"
#include "runtime/checkpoint_manifest.h"
#include "train/compat_version.h"

namespace kbit::train {

inline constexpr const char* kRunStateFile = "run_state.json";

std::string checkpoint_name(std::int64_t step);

/// Whatever decides a run's updates, by name.
using Settings = std::vector<std::pair<std::string, std::string>>;

struct RunState {
  static RunState read(const fs::path& folder);
  /// Writes run_state.json and trainer_state.json.
  void write(const fs::path& folder) const;
  void write_trainer_state(const fs::path& folder) const;

  /// Adds the values of an applied step to `unlogged`. A metric that is not finite is left out.
  void add_unlogged(const LogEntry& values);
  /// Returns the means of the steps since the last call, of which there must be some. `num_tokens`
  /// is a running total, so it keeps its last value, as the learning rate and gradient norm do.
  LogEntry take_unlogged();

  /// Throws an Error that names the differences, if there are any.
  void require_settings(const Settings& wanted, const fs::path& checkpoint) const;

  /// The version that the run began with.
  CompatVersion compat = kCurrentCompatVersion;
  Settings settings;
  std::int64_t max_steps = 0;
  /// The step of the checkpoint with the best held-out score, or 0, and that score.
  std::int64_t best_step = 0;
  double best_loss = 0;
  /// The micro-batch size in tokens, or 0 if batches are not split. It affects rounding.
  int pass_tokens = 0;

  /// `step` counts finished steps, and `updates` those that were applied rather than skipped.
  std::int64_t step = 0;
  std::int64_t updates = 0;
  std::int64_t skipped_in_a_row = 0;
  std::int64_t tokens = 0;
  double epoch = 0;
  /// The number of applied steps since the last log entry, and the sums of their metrics.
  std::int64_t unlogged_steps = 0;
  LogEntry unlogged;
  /// The number of those steps that lacked a metric, if any did.
  std::map<std::string, std::int64_t> unlogged_gaps;
  /// The log. Its sample answers are never stored, since they can repeat the data.
  std::vector<LogEntry> history;
  /// The run's id in each tracker that it reports to.
  std::map<std::string, std::string> tracker_runs;
};

}  // namespace kbit::train
