// Where a run stands. With the adapter and the optimizer's state, it is all that the run needs to
// go on: batches, rates and dropout are functions of the settings and of these counts.
#pragma once

#include <cstdint>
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

  /// Throws an Error that names the differences, if there are any.
  void require_settings(const Settings& wanted, const fs::path& checkpoint) const;

  /// Those that the run began with, and keeps.
  CompatVersion compat = kCurrentCompatVersion;
  Settings settings;
  std::int64_t max_steps = 0;
  /// The step of the checkpoint with the lowest held-out loss, or 0, and that loss.
  std::int64_t best_step = 0;
  double best_loss = 0;
  /// How batches are split (0 if they are not), which changes the rounding.
  int pass_tokens = 0;

  /// The steps that are done, and those of them that were applied.
  std::int64_t step = 0;
  std::int64_t updates = 0;
  std::int64_t skipped_in_a_row = 0;
  std::int64_t tokens = 0;
  double epoch = 0;
  /// The applied steps since the last entry of the log: their number, and an entry with the sum of
  /// their losses.
  std::int64_t unlogged_steps = 0;
  LogEntry unlogged;
  /// Its samples are never stored, since answers can repeat the data.
  std::vector<LogEntry> history;
};

}  // namespace kbit::train
