#include <algorithm>
#include <cmath>

#include <fmt/core.h>

#include "train/report/report.h"

namespace kbit::train {
namespace {

constexpr double kPlotLeft = 60;
constexpr double kPlotBottom = 320;
constexpr double kPlotWidth = 560;
constexpr double kPlotHeight = 280;
constexpr const char* kTrainingColour = "#1d4ed8";
constexpr const char* kHeldOutColour = "#c2410c";

/// Returns the smallest of 1, 2 and 5 times a power of ten that splits `range` into at most 6
/// parts.
double tick_spacing(double range) {
  const double power = std::pow(10.0, std::floor(std::log10(range / 6)));
  for (const double factor : {1, 2, 5}) {
    if (range <= 6 * factor * power) return factor * power;
  }
  return 10 * power;
}

/// Returns a moving average, whose window narrows towards the start.
std::vector<LossPoint> smoothed(const std::vector<LossPoint>& points) {
  std::vector<double> sums{0};
  for (const LossPoint& point : points) sums.push_back(sums.back() + point.loss);
  std::vector<LossPoint> result = points;
  for (size_t i = 0; i < points.size(); ++i) {
    const size_t reach = std::min(i / 2, points.size() / 15);
    const size_t end = std::min(points.size(), i + reach + 1);
    result[i].loss = (sums[end] - sums[i - reach]) / static_cast<double>(end + reach - i);
  }
  return result;
}

class Plot {
 public:
  Plot(std::int64_t steps, double lowest, double highest)
      : steps_(steps),
        tick_(tick_spacing(std::max({highest - lowest, highest / 20, 1e-3}))),
        floor_(std::floor(lowest / tick_) * tick_),
        ticks_(std::max(1, static_cast<int>(std::ceil((highest - floor_) / tick_)))) {}

  double x(std::int64_t step) const {
    return kPlotLeft + kPlotWidth * static_cast<double>(step) / static_cast<double>(steps_);
  }
  double y(double loss) const {
    return kPlotBottom - kPlotHeight * (loss - floor_) / (ticks_ * tick_);
  }

  std::string axes() const {
    std::string svg = "<text x='340' y='360'>step</text>\n";
    for (int i = 0; i <= ticks_; ++i) {
      svg += fmt::format(
          "<path d='M{0} {1:.1f}h{2}' stroke='#ddd'/>"
          "<text x='{3}' y='{4:.1f}' text-anchor='end'>{5:.4g}</text>\n",
          kPlotLeft, y(floor_ + i * tick_), kPlotWidth, kPlotLeft - 8, y(floor_ + i * tick_) + 4,
          floor_ + i * tick_);
    }
    const std::int64_t spacing = std::llround(std::max(1.0, tick_spacing(steps_)));
    for (std::int64_t step = 0; step <= steps_; step += spacing)
      svg += fmt::format("<text x='{:.1f}' y='{}'>{}</text>\n", x(step), kPlotBottom + 18, step);
    return svg;
  }

  std::string line(const std::vector<LossPoint>& points, const char* colour, double width) const {
    std::string places;
    for (const LossPoint& point : points)
      places += fmt::format("{:.1f},{:.1f} ", x(point.step), y(point.loss));
    return fmt::format(
        "<polyline points='{}' fill='none' stroke='{}' stroke-width='{}' "
        "stroke-linejoin='round'/>\n",
        places, colour, width);
  }

  std::string dot(const LossPoint& point, const char* colour) const {
    return fmt::format("<circle cx='{:.1f}' cy='{:.1f}' r='3' fill='{}'/>\n", x(point.step),
                       y(point.loss), colour);
  }

 private:
  std::int64_t steps_;
  double tick_;
  double floor_;
  int ticks_;
};

std::string legend(double x, const char* colour, const std::string& text) {
  return fmt::format("<text x='{}' y='24' fill='{}' text-anchor='start'>{}</text>\n", x, colour,
                     text);
}

}  // namespace

std::vector<LossPoint> loss_curve(const RunState& state, bool held_out) {
  std::vector<LossPoint> points;
  for (const LogEntry& entry : state.history) {
    const double loss = entry.eval_loss.value_or(entry.loss);
    if (entry.eval_loss.has_value() == held_out && std::isfinite(loss))
      points.push_back({entry.step, loss, entry.accuracy});
  }
  return points;
}

std::string loss_plot(const RunState& state) {
  constexpr size_t kMaxDots = 30;
  const std::vector<LossPoint> training = loss_curve(state, false);
  const std::vector<LossPoint> held_out = loss_curve(state, true);
  std::vector<LossPoint> all = training;
  all.insert(all.end(), held_out.begin(), held_out.end());
  if (all.empty()) all.push_back({});
  const auto [lowest, highest] = std::ranges::minmax(all, {}, &LossPoint::loss);
  const Plot plot(state.max_steps, lowest.loss, highest.loss);

  std::string svg =
      "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 640 370' width='640' height='370' "
      "font-family='sans-serif' font-size='13' text-anchor='middle'>\n"
      "<rect width='640' height='370' fill='white'/>\n" +
      plot.axes();
  const bool is_noisy = training.size() > kMaxDots;
  if (is_noisy) svg += plot.line(training, "#bfdbfe", 1);
  svg += plot.line(is_noisy ? smoothed(training) : training, kTrainingColour, 2);
  if (training.size() == 1) svg += plot.dot(training[0], kTrainingColour);
  svg += legend(kPlotLeft, kTrainingColour, is_noisy ? "training loss, smoothed" : "training loss");
  if (held_out.empty()) return svg + "</svg>\n";

  // The line is dashed, since the loss between two evaluations is unknown.
  svg += "<g stroke-dasharray='2 5'>" + plot.line(held_out, kHeldOutColour, 1.5) + "</g>\n";
  const LossPoint best = std::ranges::min(held_out, {}, &LossPoint::loss);
  for (const LossPoint& point : held_out) {
    if (held_out.size() <= kMaxDots || point.step == best.step)
      svg += plot.dot(point, kHeldOutColour);
  }
  return svg +
         legend(kPlotLeft + 200, kHeldOutColour,
                fmt::format("held-out loss, lowest {:.4g} at step {}", best.loss, best.step)) +
         "</svg>\n";
}

}  // namespace kbit::train
