#include "train/report/reporter.h"

#include <cmath>
#include <set>
#include <utility>

#include <nlohmann/json.hpp>

#include "base/log.h"
#include "base/strings.h"
#include "formats/result_files.h"
#include "train/data/data_record.h"
#include "train/report/console.h"
#include "train/report/hub_push.h"
#include "train/report/log_entry.h"
#include "train/report/plot.h"
#include "train/report/tensorboard.h"
#include "train/report/trackers.h"

namespace kbit::train {
namespace {

/// Whether `value` is worse than `other` by more than `margin` times the size of `other`.
bool is_clearly_worse(const LeadMetric& metric, double value, double other, double margin) {
  return metric.is_better(other, value) && std::abs(value - other) > margin * std::abs(other);
}

void warn_of_decline(const LeadMetric& metric, const TrainResult& result) {
  const bool held_out = entry_at(result.history, /*held_out=*/true, 0) != nullptr;
  const LogEntry* first = entry_at(result.history, held_out, 0);
  if (first == nullptr) return;
  const std::optional<double> before = first->metric(metric.name);
  const std::optional<double> after =
      entry_at(result.history, held_out, result.adapter_step)->metric(metric.name);
  // Training metrics are measured on different rows each time, so they need a larger margin.
  if (!before || !after || !is_clearly_worse(metric, *after, *before, held_out ? 0.05 : 1)) return;
  log::warning(
      "the {} {} {} from {} to {}, so the adapter is probably worse than what it started from; try "
      "a lower --learning-rate or fewer epochs",
      held_out ? "held-out" : "training", metric.label, metric.higher_is_better ? "fell" : "rose",
      metric.format(*before), metric.format(*after));
}

void warn_of_better_checkpoint(const LeadMetric& metric, const RunState& state,
                               const TrainResult& result) {
  const LogEntry* last = entry_at(result.history, /*held_out=*/true, result.adapter_step);
  if (state.best_step == 0 || last == nullptr) return;
  const double value = last->metric(metric.name).value_or(state.best_loss);
  if (!std::isnan(value) && !is_clearly_worse(metric, value, state.best_loss, 0.01)) return;
  log::warning(
      "{} had a {} held-out {}, {}, so the later steps overfit; use that folder, or add "
      "--load-best-model-at-end",
      checkpoint_name(state.best_step), metric.higher_is_better ? "higher" : "lower", metric.label,
      metric.format(state.best_loss));
}

/// The settings name the model and the data only by their digests.
Json tracked_config(const MethodReport& method, const std::string& hub_model,
                    const RunState& state) {
  Json config{{"method", method.name}, {"max_steps", state.max_steps}};
  if (!hub_model.empty()) config["base_model"] = hub_model;
  for (const auto& [name, value] : state.settings) {
    // A digest of 16 hex digits may happen to read as a number.
    const bool is_number = value.size() < 16 && to_number<double>(value) && Json::accept(value);
    config[name] = is_number ? Json::parse(value) : Json(value);
  }
  return config;
}

/// Leaves out checkpoints, event files and whatever else the user keeps in the folder.
std::set<std::string> finished_adapter_files(const fs::path& folder) {
  std::set<std::string> names = result_files(folder, entry_names(folder));
  names.insert({"README.md", kPlotFile, kTrainerStateFile, kDataRecordFile});
  return names;
}

}  // namespace

struct Reporter::Parts {
  Parts(const TrainOptions& given, std::string_view name)
      : options(given),
        method(method_report(name)),
        push(given, given.output_dir),
        trackers(given),
        console(method) {}

  const TrainOptions& options;
  const MethodReport& method;
  HubPush push;
  Trackers trackers;
  Console console;
  std::optional<EventFile> events;
  /// The id of the base, unless that is a local folder.
  std::string hub_model;
};

Reporter::Reporter(const TrainOptions& options, std::string_view method, std::string base_model)
    : parts_(std::make_unique<Parts>(options, method)) {
  if (!base_model.starts_with('/')) {
    parts_->hub_model = std::move(base_model);
  } else if (options.push_to_hub) {
    log::warning(
        "the pushed adapter will name its base by the path {}, so others must bring that model "
        "themselves",
        base_model);
  }
}

Reporter::~Reporter() = default;

void Reporter::start(RunState& state, const ModelText& text,
                     const std::vector<std::string>& prompts, std::vector<std::string> references) {
  if (writes_events(parts_->options)) {
    parts_->events.emplace(parts_->options.output_dir);
    for (const LogEntry& entry : state.history) parts_->events->add(entry);
  }
  parts_->trackers.start(state, tracked_config(parts_->method, parts_->hub_model, state));
  parts_->console.start(state, text, prompts, std::move(references));
}

void Reporter::step(const RunState& state, const LogEntry& values, const Pace& pace) {
  parts_->console.step(state, values, pace);
}

void Reporter::log(const RunState& state) {
  const LogEntry& entry = state.history.back();
  parts_->console.log(state);
  if (parts_->events) parts_->events->add(entry);
  parts_->trackers.add(entry);
  if (parts_->options.on_log) parts_->options.on_log(entry);
}

void Reporter::rollouts(std::span<const ShownRollout> group) {
  parts_->console.rollouts(group);
}

void Reporter::finish(const RunState& state, TrainResult& result) {
  result.metrics = last_values(result.history, result.adapter_step);
  parts_->console.finish(state, result);
  warn_of_decline(parts_->method.best, result);
  warn_of_better_checkpoint(parts_->method.best, state, result);
  parts_->trackers.finish();
  if (!parts_->push.is_wanted()) return;
  const fs::path folder = parts_->options.output_dir;
  result.hub_url = parts_->push.upload(folder, finished_adapter_files(folder));
}

}  // namespace kbit::train
