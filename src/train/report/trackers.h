// Sends a run's settings and metrics to MLflow, Weights & Biases and Trackio. They get no text of
// the data, and no path.
#pragma once

#include <list>
#include <string>
#include <string_view>

#include "kbit/publish.h"
#include "train/checkpoint/run_state.h"
#include "train/report/integration.h"

namespace kbit::train {

class Trackers {
 public:
  /// Throws an Error if a package or a login is missing.
  explicit Trackers(const TrackingOptions& options);
  Trackers(const Trackers&) = delete;
  Trackers& operator=(const Trackers&) = delete;
  /// Marks the runs as interrupted or failed, unless `finish` was called.
  ~Trackers();

  /// Continues the runs that `state` names, or else starts new ones with its log so far, and
  /// records their ids in it. `config` is an object. Throws an Error if a tracker cannot be
  /// reached.
  void start(RunState& state, const Json& config);
  /// Never waits. A tracker that fails gets a warning, and no more entries.
  void add(const LogEntry& entry);
  void finish();

 private:
  struct Tracker {
    explicit Tracker(const std::string& service) : name(service), child(service) {}

    std::string name;
    Integration child;
    bool is_running = false;
  };

  void end_runs(std::string_view status, double seconds);

  TrackingOptions options_;
  std::list<Tracker> trackers_;
};

}  // namespace kbit::train
