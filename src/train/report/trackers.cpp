#include "train/report/trackers.h"

#include <algorithm>
#include <cmath>
#include <span>
#include <utility>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/interrupt.h"
#include "base/log.h"
#include "train/report/log_entry.h"

namespace kbit::train {
namespace {

constexpr double kTrackerSeconds = 180;
/// A run that is being stopped waits only this long for each tracker.
constexpr double kStoppingSeconds = 10;

Json entries_for_tracker(std::span<const LogEntry> entries) {
  Json list = Json::array();
  for (const LogEntry& entry : entries) {
    Json values = Json::object();
    for (const auto& [tag, value] : tagged_values(entry)) {
      if (std::isfinite(value)) values[tag] = value;
    }
    list.push_back({{"step", entry.step}, {"values", values}});
  }
  return {{"entries", list}};
}

Json result_before_training(const std::string& name, Integration& child) {
  try {
    return child.receive(kTrackerSeconds);
  } catch (const Error& failure) {
    throw Error(format_message("cannot report to {}: {}", name, failure.cause()),
                failure.cure().empty() ? format_message("fix that, or take it out of --report-to")
                                       : failure.cure());
  }
}

}  // namespace

Trackers::Trackers(const TrackingOptions& options) : options_(options) {
  for (const std::string& name : options.report_to) {
    if (name == "none" || name == "tensorboard") continue;
    if (name != "mlflow" && name != "wandb" && name != "trackio") {
      throw error("--report-to is '{}'", name)
          .cure("use tensorboard, mlflow, wandb, trackio or none");
    }
    if (std::ranges::count(trackers_, name, &Tracker::name) == 0) trackers_.emplace_back(name);
  }
  for (Tracker& tracker : trackers_) result_before_training(tracker.name, tracker.child);
}

Trackers::~Trackers() {
  if (std::ranges::none_of(trackers_, &Tracker::is_running)) return;
  const char* const status = interrupt_requested() ? "interrupted" : "failed";
  const InterruptHold hold;
  end_runs(status, kStoppingSeconds);
}

void Trackers::start(RunState& state, const Json& config) {
  for (Tracker& tracker : trackers_) {
    tracker.child.send("start", {{"project", options_.project},
                                 {"name", options_.run_name},
                                 {"run_id", state.tracker_runs[tracker.name]},
                                 {"config", config}});
    const Json run = result_before_training(tracker.name, tracker.child);
    tracker.is_running = true;
    state.tracker_runs[tracker.name] = run.at("id");
    const bool is_resumed = run.at("is_resumed");
    if (!is_resumed) tracker.child.send("log", entries_for_tracker(state.history));
    log::info("{}: {} {}", tracker.name, is_resumed ? "continuing" : "logging to",
              run.at("place").get<std::string>());
  }
}

void Trackers::add(const LogEntry& entry) {
  // An interrupt waits until every tracker and the user's callback have the entry.
  const InterruptHold hold;
  trackers_.remove_if([&](Tracker& tracker) {
    try {
      tracker.child.send("log", entries_for_tracker({&entry, 1}));
      tracker.child.poll();
      return false;
    } catch (const Error& failure) {
      log::warning("{} has failed, and training goes on without it: {}", tracker.name,
                   failure.cause());
      return true;
    }
  });
}

void Trackers::finish() {
  end_runs("finished", kTrackerSeconds);
}

void Trackers::end_runs(std::string_view status, double seconds) {
  for (Tracker& tracker : trackers_) {
    if (!std::exchange(tracker.is_running, false)) continue;
    try {
      tracker.child.send("finish", {{"status", status}});
      tracker.child.receive(seconds);
    } catch (const Error& failure) {
      log::warning("{} has failed, and may lack the end of the log: {}", tracker.name,
                   failure.cause());
    }
  }
  trackers_.clear();
}

}  // namespace kbit::train
