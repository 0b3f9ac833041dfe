#include "kbit/plot.h"

#include <algorithm>

#include <nlohmann/json.hpp>
#include <unistd.h>

#include "base/table.h"
#include "cli/commands/commands.h"
#include "cli/output.h"

namespace kbit::cli {
namespace {

Json plotted_run_as_json(const PlottedRun& run) {
  return {{"name", run.name},
          {"steps", run.steps},
          {"metrics", describe_as_json(run.metrics)},
          {"best_metric", run.best ? Json(run.best->value) : Json()},
          {"best_step", run.best ? Json(run.best_step) : Json()}};
}

/// The columns are the metrics of the first run's method.
TextTable plotted_runs_as_table(const std::vector<PlottedRun>& runs) {
  const auto evaluated =
      std::ranges::find_if(runs, [](const PlottedRun& run) { return run.best.has_value(); });
  std::vector<std::string> names{runs.front().lead};
  if (evaluated != runs.end()) names.push_back("eval_" + runs.front().lead);

  TextTable table("lr");
  std::vector<std::string> header{"run", "steps"};
  header.insert(header.end(), names.begin(), names.end());
  if (evaluated != runs.end())
    header.insert(header.end(), {"best " + evaluated->best->name, "at step"});
  table.add_header(header);
  for (const PlottedRun& run : runs) {
    std::vector<TextTable::Cell> row{run.name, std::to_string(run.steps)};
    for (const std::string& name : names) {
      const auto metric = std::ranges::find(run.metrics, name, &Metric::name);
      row.emplace_back(metric != run.metrics.end() ? fmt::format("{:.4f}", metric->value) : "");
    }
    if (run.best && run.best->name == evaluated->best->name)
      row.insert(row.end(),
                 {fmt::format("{:.4f}", run.best->value), std::to_string(run.best_step)});
    table.add_row(std::move(row));
  }
  return table;
}

void plot_and_compare(options::PlotArguments& arguments, const Parser& /*parser*/) {
  const std::vector<PlottedRun> runs = plot_runs(arguments.runs, arguments.options);
  const std::string& file = arguments.options.output_file;
  if (!arguments.json) {
    return print(plotted_runs_as_table(runs).render(Terminal::of(STDOUT_FILENO)) +
                 fmt::format("wrote the plot to {}\n", printable(file)));
  }
  Json report{{"plot", file}, {"runs", Json::array()}};
  for (const PlottedRun& run : runs) report["runs"].push_back(plotted_run_as_json(run));
  print_json(report);
}

}  // namespace

Command plot_command() {
  return make_command("plot", "Compare training runs in one plot", plot_and_compare,
                      {"./rank-8 ./rank-32", "./my-adapter/checkpoint-500 -o so-far.svg"});
}

}  // namespace kbit::cli
