#include "train/report/plot.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include <fmt/core.h>

#include "base/terminal.h"
#include "train/report/chart.h"

namespace kbit::train {
namespace {

constexpr double kPlotWidth = 800;
/// The room for a chart's y-labels on its left, and for its title and x-labels.
constexpr double kLabelWidth = 58;
constexpr double kTitleHeight = 38;
constexpr double kStepsHeight = 26;
constexpr double kRightMargin = 24;
constexpr double kLegendRow = 20;
constexpr double kLeadHeight = 250;
constexpr double kSmallHeight = 110;
/// A longer training curve is smoothed, and a longer held-out curve has no dots.
constexpr size_t kMaxDots = 30;

/// Okabe and Ito's palette, whose colours people with colour blindness can tell apart.
constexpr std::array kPalette{"#0072b2", "#d55e00", "#009e73", "#cc79a7",
                              "#e69f00", "#56b4e9", "#000000"};
constexpr const char* kSolid = "stroke-width='2'";
/// The held-out line is dashed, since the values between two evaluations are unknown.
constexpr const char* kDashed = "stroke-width='1.5' stroke-dasharray='3 4'";

constexpr LeadMetric kLearningRate{"learning_rate", "learning rate"};
constexpr LeadMetric kGradientNorm{"grad_norm", "gradient norm"};

Curve curve_of(const RunCurves& run, const LeadMetric& metric, bool held_out) {
  const std::string key = (held_out ? "eval_" : "") + std::string(metric.name);
  Curve curve;
  for (const LogEntry& entry : run.history) {
    for (const auto& [name, value] : entry.values()) {
      if (name == key && std::isfinite(value))
        curve.push_back({static_cast<double>(entry.step), value});
    }
  }
  return curve;
}

class Figure {
 public:
  Figure(const MethodReport& method, std::span<const RunCurves> runs)
      : method_(method), runs_(runs) {}

  std::string svg() {
    std::vector<LeadMetric> metrics = method_.leads;
    std::erase_if(metrics, [&](const LeadMetric& lead) {
      return std::ranges::none_of(
          runs_, [&](const RunCurves& run) { return has_metric(run.history, lead.name); });
    });
    metrics.insert(metrics.end(), {kLearningRate, kGradientNorm});

    std::string body = legend();
    body += chart(metrics.front(), 0, 1, kLeadHeight);
    const size_t others = metrics.size() - 1;
    const size_t columns = others == 3 ? 3 : 2;
    for (size_t i = 0; i < others; ++i) {
      if (i % columns == 0)
        top_ += kTitleHeight + (i == 0 ? kLeadHeight : kSmallHeight) + kStepsHeight;
      body += "<g>\n" + chart(metrics[i + 1], i % columns, columns, kSmallHeight) + "</g>\n";
    }
    const double height = top_ + kTitleHeight + kSmallHeight + kStepsHeight + 24;
    return fmt::format(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 {0} {1}' width='{0}' height='{1}' "
        "font-family='sans-serif' font-size='11' fill='#4b5563' stroke-linejoin='round'>\n"
        "<rect width='{0}' height='{1}' fill='white'/>\n{2}{3}</svg>\n",
        kPlotWidth, height, body,
        svg_text((kLabelWidth + kPlotWidth - kRightMargin) / 2, height - 12, "step",
                 "text-anchor='middle'"));
  }

 private:
  /// A single run has a second colour for its held-out values.
  const char* colour(size_t run, bool held_out) const {
    return kPalette[runs_.size() == 1 && held_out ? 1 : run % kPalette.size()];
  }

  /// All runs are smoothed or none, so that one does not only look steadier than another.
  bool is_smoothed() const {
    return std::ranges::any_of(runs_, [&](const RunCurves& run) {
      return curve_of(run, method_.leads.front(), false).size() > kMaxDots;
    });
  }

  std::string legend() {
    std::string svg;
    double left = kLabelWidth;
    top_ = 22;
    const auto add = [&](const std::string& text, const char* stroke, const char* style) {
      const double width = 44 + 6.8 * static_cast<double>(display_width(text));
      if (left > kLabelWidth && left + width > kPlotWidth) {
        left = kLabelWidth;
        top_ += kLegendRow;
      }
      svg += fmt::format("<path d='M{:.1f} {}h18' stroke='{}' {}/>", left, top_ - 4, stroke, style);
      svg += svg_text(left + 24, top_, text, "font-size='12'");
      left += width;
    };
    const bool is_alone = runs_.size() == 1;
    const char* const training = is_smoothed() ? "training, smoothed" : "training";
    if (is_alone) add(training, colour(0, false), kSolid);
    bool has_held_out = false;
    for (size_t i = 0; i < runs_.size(); ++i) {
      if (!is_alone) add(clipped(printable(runs_[i].name), 90), colour(i, false), kSolid);
      const LogEntry* best = best_evaluation(runs_[i].history, method_.best);
      has_held_out |= best != nullptr;
      if (!is_alone || best == nullptr) continue;
      add(fmt::format("held-out: best {} {} at step {}", method_.best.label,
                      method_.best.format(*best->metric(method_.best.name)), best->step),
          colour(0, true), kDashed);
    }
    if (!is_alone) add(training, "#6b7280", kSolid);
    if (!is_alone && has_held_out) add("held-out, with the best step circled", "#6b7280", kDashed);
    return svg;
  }

  std::string chart(const LeadMetric& metric, size_t column, size_t columns, double height) const {
    constexpr size_t kMaxPoints = 300;
    struct Lines {
      Curve raw;
      Curve training;
      Curve held_out;
    };
    std::vector<Lines> lines;
    Curve all;
    double steps = 0;
    for (const RunCurves& run : runs_) {
      const Curve logged = downsampled(curve_of(run, metric, false), kMaxPoints);
      const bool is_noisy = is_smoothed() && metric.name != kLearningRate.name;
      lines.push_back({is_noisy && runs_.size() == 1 ? logged : Curve(),
                       is_noisy ? smoothed(logged) : logged, curve_of(run, metric, true)});
      for (const Curve* curve : {&lines.back().raw, &lines.back().training, &lines.back().held_out})
        all.insert(all.end(), curve->begin(), curve->end());
      steps = std::max(steps, static_cast<double>(run.max_steps));
    }
    if (metric.name == kLearningRate.name || metric.name == kGradientNorm.name) all.push_back({});

    const double pitch = (kPlotWidth - kRightMargin) / static_cast<double>(columns);
    const Chart frame({kLabelWidth + pitch * static_cast<double>(column), top_ + kTitleHeight,
                       pitch - kLabelWidth, height},
                      steps, all, metric.unit == LeadMetric::Unit::fraction);
    std::string svg = frame.axes(metric.label);
    for (size_t i = 0; i < runs_.size(); ++i) {
      const auto& [raw, training, held_out] = lines[i];
      if (!raw.empty()) svg += frame.line(raw, colour(i, false), "opacity='0.25'");
      svg += frame.line(training, colour(i, false), kSolid);
      if (training.size() == 1) svg += frame.dot(training[0], colour(i, false));
      if (held_out.empty()) continue;
      svg += frame.line(downsampled(held_out, kMaxPoints), colour(i, true), kDashed);
      const LogEntry* best = best_evaluation(runs_[i].history, method_.best);
      for (const ChartPoint& point : held_out) {
        const bool is_best = best != nullptr && point.step == static_cast<double>(best->step);
        if (is_best || held_out.size() * columns <= kMaxDots)
          svg += frame.dot(point, colour(i, true));
        if (is_best) svg += frame.ring(point, colour(i, true));
      }
    }
    return svg;
  }

  const MethodReport& method_;
  std::span<const RunCurves> runs_;
  /// Where the next row of charts begins.
  double top_ = 0;
};

}  // namespace

std::string plot_svg(const MethodReport& method, std::span<const RunCurves> runs) {
  return Figure(method, runs).svg();
}

}  // namespace kbit::train
