// A run's progress as the user sees it: a bar that is redrawn on a terminal, or else plain lines.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "base/clock.h"
#include "train/report/chart.h"
#include "train/report/last_turn.h"
#include "train/report/methods.h"
#include "train/report/reporter.h"

namespace kbit::train {

/// The functions are those of Reporter.
class Console {
 public:
  explicit Console(const MethodReport& method) : method_(method) {}
  Console(const Console&) = delete;
  Console& operator=(const Console&) = delete;
  ~Console();

  void start(const RunState& state, const ModelText& text, const std::vector<std::string>& prompts,
             std::vector<std::string> references);
  void step(const RunState& state, const LogEntry& values, const Pace& pace);
  void log(const RunState& state);
  void rollouts(std::span<const ShownRollout> group);
  /// Shows a table of the lead metrics at the start, at the best step and in the adapter.
  void finish(const RunState& state, const TrainResult& result);

 private:
  void add_to_trend(const LogEntry& values);
  void show_evaluation(const RunState& state);
  /// Leaves an empty line on a terminal, unless there is one already.
  void end_paragraph();
  std::string time_left() const;
  void draw_bar();

  const MethodReport& method_;
  LastTurn last_turn_;
  std::vector<std::string> references_;
  /// The sample answers of the last evaluation.
  std::vector<std::string> answers_;
  bool has_paragraph_ = true;
  std::int64_t step_ = 0;
  std::int64_t max_steps_ = 0;
  LogEntry latest_;
  Pace pace_;
  /// The first lead metric of each step, for the sparkline.
  Curve trend_;
  Stopwatch since_drawing_;
  /// The first step whose rollouts are shown next.
  std::int64_t next_rollouts_ = 0;
};

}  // namespace kbit::train
