// The line that shows a run's progress on a terminal.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "base/terminal.h"
#include "train/report/chart.h"

namespace kbit::train {

/// Draws the curve with at most `width` block characters, from its lowest value to its highest.
std::string sparkline(const Curve& curve, size_t width);

struct ProgressBar {
  /// Returns one line that is narrower than the terminal. The least useful parts give way first.
  std::string render(const Terminal& terminal) const;

  std::int64_t step;
  std::int64_t max_steps;
  /// The course of the first of `figures`.
  const Curve& trend;
  /// Texts such as "loss 0.6931". These and the next two are empty before the first step.
  std::vector<std::string> figures;
  std::string speed;
  std::string time_left;
};

}  // namespace kbit::train
