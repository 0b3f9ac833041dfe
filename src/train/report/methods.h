// How each training method is presented: its name, its paper and the metrics that lead its report.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "kbit/train_log.h"

namespace kbit::train {

struct LeadMetric {
  /// TRL's name, as LogEntry::metric takes it.
  std::string_view name;
  /// The name for people, such as "reward accuracy".
  std::string_view label;
  enum class Unit { number, fraction, tokens } unit = Unit::number;
  bool higher_is_better = false;

  /// Returns a text such as "0.6931" or "71.9%".
  std::string format(double value) const;
  bool is_better(double value, double other) const {
    return higher_is_better ? value > other : value < other;
  }
};

struct MethodReport {
  /// The value of `--method`.
  std::string_view name;
  /// The name for people, such as "DPO".
  std::string_view title;
  /// The arXiv id of the method's paper, or empty.
  std::string_view paper;
  /// The tag that TRL gives the method's model cards, and the hub's name for the task.
  std::string_view tag;
  std::string_view pipeline;
  /// The progress line, the plot and the card show these, in this order, if the log has them.
  std::vector<LeadMetric> leads;
  /// The held-out metric that decides which step is the best.
  LeadMetric best;
};

/// Throws an Error for an unknown method.
const MethodReport& method_report(std::string_view method);
/// Returns the method that wrote a log, judging by the names of its metrics.
const MethodReport& method_of_log(std::span<const LogEntry> history);

bool has_metric(std::span<const LogEntry> history, std::string_view name);
/// Returns the first evaluation with the best value of `lead`, or null.
const LogEntry* best_evaluation(std::span<const LogEntry> history, const LeadMetric& lead);

}  // namespace kbit::train
