// Tells the user how a run is going: on the terminal, in TensorBoard and other trackers, and
// through the `on_log` callback. The trainer itself formats nothing.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "kbit/train.h"
#include "train/checkpoint/run_state.h"
#include "train/data/dataset.h"

namespace kbit::train {

/// The speed of the steps since this process started or resumed the run.
struct Pace {
  double tokens_per_second = 0;
  double seconds_per_step = 0;
};

/// A completion that the policy sampled. Only the terminal shows it.
struct ShownRollout {
  /// The prompt as the chat template rendered it.
  std::string prompt;
  std::string completion;
  std::optional<double> reward;
};

class Reporter {
 public:
  /// Throws an Error if a tracker's package or a login is missing, so create it before the slow
  /// work. `options` must outlive it. `method` is the value of `--method`, and `base_model` is a
  /// hub id or an absolute path.
  Reporter(const TrainOptions& options, std::string_view method, std::string base_model);
  Reporter(const Reporter&) = delete;
  Reporter& operator=(const Reporter&) = delete;
  /// Without a call of `finish`, the trackers mark their runs as stopped.
  ~Reporter();

  /// Opens the event file and the trackers' runs, whose ids it records in `state`. The held-out
  /// `prompts` and the data's `references` are shown with the sample answers.
  void start(RunState& state, const ModelText& text, const std::vector<std::string>& prompts,
             std::vector<std::string> references);
  /// Call it after each step that `state` has counted, with that step's own values.
  void step(const RunState& state, const LogEntry& values, const Pace& pace);
  /// Call it after each new entry of `state.history`, once the best step is updated. It runs the
  /// user's callback last, which may throw.
  void log(const RunState& state);
  /// Call it with each step's rollouts. It shows the best and the worst of one prompt now and then.
  void rollouts(std::span<const ShownRollout> group);
  /// Call it once the adapter is written. It ends the trackers' runs, warns of a poor result, and
  /// pushes the adapter to the hub.
  void finish(const RunState& state, TrainResult& result);

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace kbit::train
