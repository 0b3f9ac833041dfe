// The plot of one or several runs: the method's lead metrics, the learning rate and the gradient
// norm.
#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "train/report/methods.h"

namespace kbit::train {

inline constexpr const char* kPlotFile = "loss.svg";

struct RunCurves {
  /// The name in the legend, which the plot of a single run leaves out.
  std::string name;
  std::int64_t max_steps = 0;
  std::span<const LogEntry> history;
};

/// Returns an SVG document.
std::string plot_svg(const MethodReport& method, std::span<const RunCurves> runs);

}  // namespace kbit::train
