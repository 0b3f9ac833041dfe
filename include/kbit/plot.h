// Compares training runs in one plot.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "kbit/train_log.h"

namespace kbit {

struct PlotOptions {
  std::string output_file = "runs.svg";
  bool overwrite = false;
};

struct PlottedRun {
  /// The name in the plot's legend.
  std::string name;
  std::int64_t steps = 0;
  /// The last value of each metric, under its name in trainer_state.json.
  Metrics metrics;
  /// The name of the metric that leads the plot.
  std::string lead;
  /// The best held-out score and its step, if the run was evaluated.
  std::optional<Metric> best;
  std::int64_t best_step = 0;
};

/// Writes an SVG file with the curves of `runs`. Each is an output folder, a checkpoint or a
/// trainer_state.json, of kbit's or of transformers' Trainer.
std::vector<PlottedRun> plot_runs(const std::vector<std::string>& runs,
                                  const PlotOptions& options = {});

}  // namespace kbit
