// A line chart in SVG, with the step on its x-axis.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

namespace kbit::train {

struct ChartPoint {
  double step;
  double value;
};

using Curve = std::vector<ChartPoint>;

/// Returns the means of at most `count` runs of neighbouring points.
Curve downsampled(const Curve& curve, size_t count);
/// Returns a moving average, whose window narrows towards the start.
Curve smoothed(const Curve& curve);

/// Returns a `text` element. `attributes` is markup, and `content` is escaped.
std::string svg_text(double x, double y, std::string_view content,
                     std::string_view attributes = {});

class Chart {
 public:
  struct Box {
    double left;
    double top;
    double width;
    double height;
  };

  /// The y-axis spans the values of `points`, which must be finite. Its labels are percentages if
  /// `is_fraction`. The title and the labels lie outside `box`.
  Chart(const Box& box, double steps, const Curve& points, bool is_fraction);

  std::string axes(std::string_view title) const;
  /// `attributes` is markup, as in `svg_text`.
  std::string line(const Curve& curve, std::string_view colour, std::string_view attributes) const;
  std::string dot(const ChartPoint& point, std::string_view colour) const;
  /// Circles a point.
  std::string ring(const ChartPoint& point, std::string_view colour) const;

 private:
  double x(double step) const { return box_.left + box_.width * step / steps_; }
  double y(double value) const {
    return box_.top + box_.height * (1 - (value / tick_ - first_tick_) / ticks_);
  }
  std::string label(double value) const;

  Box box_;
  double steps_;
  bool is_fraction_;
  // The y-axis runs from `first_tick_` to `first_tick_ + ticks_`, in units of `tick_`.
  double tick_ = 1;
  double first_tick_ = 0;
  int ticks_ = 1;
};

}  // namespace kbit::train
