// Reads the logs of several runs, and plots them together.

#include <algorithm>
#include <cmath>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/log.h"
#include "formats/output.h"
#include "kbit/plot.h"
#include "runtime/checkpoint_manifest.h"
#include "train/report/log_entry.h"
#include "train/report/plot.h"

namespace kbit {
namespace {

struct StoredLog {
  fs::path file;
  std::int64_t steps = 0;
  std::vector<LogEntry> history;
};

fs::path log_file_of(const fs::path& run) {
  if (fs::is_regular_file(run)) return run;
  if (fs::exists(run / train::kTrainerStateFile)) return run / train::kTrainerStateFile;
  // Trainer keeps its log only in the checkpoints.
  if (fs::is_directory(run)) {
    for (const auto& [step, checkpoint] : train::checkpoints_in(run)) {
      if (fs::exists(checkpoint / train::kTrainerStateFile))
        return checkpoint / train::kTrainerStateFile;
    }
  }
  throw error("{} {}", run.string(),
              fs::exists(run) ? "has no trainer_state.json" : "does not exist")
      .cure("give the output folder of a run that has finished or saved a checkpoint");
}

StoredLog read_stored_log(const fs::path& run) {
  StoredLog stored{.file = log_file_of(run)};
  const Json state = read_json_object(stored.file, SIZE_MAX);
  try {
    for (const Json& logged : state.at("log_history")) {
      if (!logged.contains("loss") && !logged.contains("eval_loss")) continue;
      // Trainer leaves these out under some settings.
      Json entry{{"epoch", 0}, {"grad_norm", std::nan("")}, {"learning_rate", std::nan("")}};
      entry.update(logged);
      stored.history.push_back(train::entry_from_json(entry));
      stored.steps = std::max(stored.steps, stored.history.back().step);
    }
  } catch (const Json::exception& failure) {
    throw error("{} is not a training log: {}", stored.file.string(), failure.what())
        .cure("give a run's folder, or its trainer_state.json");
  }
  if (!stored.history.empty()) return stored;
  throw error("{} has logged no step", stored.file.string()).cure("leave that run out");
}

/// Returns the paths without the folders that all of them start with.
std::vector<std::string> run_names(std::vector<std::string> paths) {
  for (std::string& path : paths) {
    if (path.size() > 1 && path.ends_with('/')) path.pop_back();
  }
  for (size_t end = 0; (end = paths.front().find('/')) != std::string::npos;) {
    const std::string folder = paths.front().substr(0, end + 1);
    const auto is_inside = [&](const std::string& path) { return path.starts_with(folder); };
    if (!std::ranges::all_of(paths, is_inside)) break;
    for (std::string& path : paths) path.erase(0, folder.size());
  }
  return paths;
}

}  // namespace

std::vector<PlottedRun> plot_runs(const std::vector<std::string>& runs,
                                  const PlotOptions& options) {
  if (runs.empty()) throw error("there is nothing to plot").cure("give a run's output folder");
  if (fs::path(options.output_file).extension() != ".svg")
    throw error("the plot is SVG, and not {}", options.output_file).cure("end the name in .svg");
  std::vector<StoredLog> logs;
  Inputs inputs;
  for (const std::string& run : runs)
    inputs.push_back(logs.emplace_back(read_stored_log(run)).file);
  OutputFile output(options.output_file, options.overwrite, inputs);

  const train::MethodReport& method = train::method_of_log(logs.front().history);
  const std::vector<std::string> names = run_names(runs);
  std::vector<train::RunCurves> curves;
  std::vector<PlottedRun> plotted;
  for (size_t i = 0; i < runs.size(); ++i) {
    const auto& [file, steps, history] = logs[i];
    const train::MethodReport& own = train::method_of_log(history);
    if (&own != &method) {
      log::warning("{} and {} were trained by different methods, so their losses do not compare",
                   runs.front(), runs[i]);
    }
    curves.push_back({names[i], steps, history});
    plotted.push_back({.name = names[i],
                       .steps = steps,
                       .metrics = train::last_values(history, steps),
                       .lead = std::string(own.leads.front().name)});
    if (const LogEntry* best = train::best_evaluation(history, own.best)) {
      plotted.back().best = {"eval_" + std::string(own.best.name), *best->metric(own.best.name)};
      plotted.back().best_step = best->step;
    }
  }
  write_file(output.path(), train::plot_svg(method, curves));
  output.commit();
  return plotted;
}

}  // namespace kbit
