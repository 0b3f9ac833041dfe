#include "train/report/chart.h"

#include <algorithm>
#include <cmath>

#include <fmt/core.h>

#include "base/strings.h"
#include "base/terminal.h"

namespace kbit::train {
namespace {

/// Returns the smallest of 1, 2 and 5 times a power of ten that splits `range` into at most
/// `parts`.
double tick_spacing(double range, double parts) {
  const double power = std::pow(10.0, std::floor(std::log10(range / parts)));
  for (const double factor : {1, 2, 5}) {
    if (range <= parts * factor * power * (1 + 1e-9)) return factor * power;
  }
  return 10 * power;
}

}  // namespace

Curve downsampled(const Curve& curve, size_t count) {
  if (curve.size() <= count) return curve;
  Curve means(count);
  for (size_t i = 0; i < count; ++i) {
    const size_t begin = i * curve.size() / count;
    const size_t end = (i + 1) * curve.size() / count;
    for (size_t j = begin; j < end; ++j) {
      means[i].step += curve[j].step / static_cast<double>(end - begin);
      means[i].value += curve[j].value / static_cast<double>(end - begin);
    }
  }
  return means;
}

Curve smoothed(const Curve& curve) {
  std::vector<double> sums{0};
  for (const ChartPoint& point : curve) sums.push_back(sums.back() + point.value);
  Curve result = curve;
  for (size_t i = 0; i < curve.size(); ++i) {
    const size_t reach = std::min(i / 2, curve.size() / 15);
    const size_t end = std::min(curve.size(), i + reach + 1);
    result[i].value = (sums[end] - sums[i - reach]) / static_cast<double>(end + reach - i);
  }
  return result;
}

std::string svg_text(double x, double y, std::string_view content, std::string_view attributes) {
  const std::string escaped = replace_all(
      replace_all(replace_all(printable(content), "&", "&amp;"), "<", "&lt;"), ">", "&gt;");
  return fmt::format("<text x='{:.1f}' y='{:.1f}' {}>{}</text>\n", x, y, attributes, escaped);
}

Chart::Chart(const Box& box, double steps, const Curve& points, bool is_fraction)
    : box_(box), steps_(std::max(steps, 1.0)), is_fraction_(is_fraction) {
  if (points.empty()) return;
  const auto [lowest, highest] = std::ranges::minmax(points, {}, &ChartPoint::value);
  const double size = std::max(std::abs(lowest.value), std::abs(highest.value));
  const double range = std::max(highest.value - lowest.value, size / 20);
  if (!std::isnormal(range)) return;
  tick_ = tick_spacing(range, 5);
  // The margin keeps a rounding error from adding a tick.
  constexpr double kMargin = 1e-6;
  first_tick_ = std::floor(lowest.value / tick_ + kMargin);
  ticks_ = static_cast<int>(std::ceil(highest.value / tick_ - kMargin) - first_tick_);
  if (ticks_ > 0) return;
  // A constant runs along the top.
  ticks_ = 1;
  first_tick_ -= 1;
}

std::string Chart::label(double value) const {
  if (is_fraction_) return fmt::format("{:.4g}%", 100 * value);
  if (value == 0) return "0";
  if (std::abs(first_tick_ + ticks_) * tick_ >= 5e-3) return fmt::format("{:.4g}", value);
  // Learning rates read best as "1.5e-4".
  const double exponent = std::floor(std::log10(std::abs(value)) + 1e-9);
  return fmt::format("{:.3g}e{:.0f}", value / std::pow(10.0, exponent), exponent);
}

std::string Chart::axes(std::string_view title) const {
  std::string svg =
      svg_text(box_.left, box_.top - 12, title, "font-size='13' font-weight='600' fill='#1f2937'");
  for (int i = 0; i <= ticks_; ++i) {
    const double value = (first_tick_ + i) * tick_;
    svg += fmt::format("<path d='M{:.1f} {:.1f}h{:.1f}' stroke='{}'/>", box_.left, y(value),
                       box_.width, i == 0 ? "#9ca3af" : "#e5e7eb");
    svg += svg_text(box_.left - 7, y(value) + 4, label(value), "text-anchor='end'");
  }
  const double spacing = std::max(1.0, tick_spacing(steps_, std::max(5.0, box_.width / 70)));
  for (int i = 0; i * spacing <= steps_; ++i) {
    svg += svg_text(x(i * spacing), box_.top + box_.height + 17, fmt::format("{:.0f}", i * spacing),
                    "text-anchor='middle'");
  }
  return svg;
}

std::string Chart::line(const Curve& curve, std::string_view colour,
                        std::string_view attributes) const {
  std::string places;
  for (const ChartPoint& point : curve)
    places += fmt::format("{:.1f},{:.1f} ", x(point.step), y(point.value));
  return fmt::format("<polyline points='{}' fill='none' stroke='{}' {}/>\n", places, colour,
                     attributes);
}

std::string Chart::dot(const ChartPoint& point, std::string_view colour) const {
  return fmt::format("<circle cx='{:.1f}' cy='{:.1f}' r='3' fill='{}'/>\n", x(point.step),
                     y(point.value), colour);
}

std::string Chart::ring(const ChartPoint& point, std::string_view colour) const {
  return fmt::format(
      "<circle cx='{:.1f}' cy='{:.1f}' r='7' fill='none' stroke='{}' stroke-width='1.5'/>\n",
      x(point.step), y(point.value), colour);
}

}  // namespace kbit::train
