#include "train/report/progress_bar.h"

#include <algorithm>
#include <array>
#include <cmath>

#include <fmt/format.h>

namespace kbit::train {
namespace {

std::string repeated_glyph(std::string_view glyph, size_t count) {
  std::string text;
  for (size_t i = 0; i < count; ++i) text += glyph;
  return text;
}

}  // namespace

std::string sparkline(const Curve& curve, size_t width) {
  constexpr std::array kLevels{"▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"};
  const Curve points = downsampled(curve, width);
  if (points.empty()) return {};
  const auto [lowest, highest] = std::ranges::minmax(points, {}, &ChartPoint::value);
  const double range = highest.value - lowest.value;
  std::string line;
  for (const ChartPoint& point : points) {
    const double height = std::isnormal(range) ? (point.value - lowest.value) / range : 0;
    line += kLevels[std::lround(height * (kLevels.size() - 1))];
  }
  return line;
}

std::string ProgressBar::render(const Terminal& terminal) const {
  constexpr size_t kIndent = 2;
  constexpr size_t kSparkColumns = 10;
  struct Part {
    std::string text;
    /// The part keeps this many columns as its text changes, so that the line stays still.
    size_t width;
    Style style = Style::plain;
    bool is_shown = false;
  };
  const std::string last = std::to_string(max_steps);
  Part count{fmt::format("{:>{}}/{}", step, last.size(), last), 0, Style::bold};
  Part lead{figures.empty() ? "" : figures.front(), 0};
  Part spark{sparkline(trend, kSparkColumns), kSparkColumns, Style::accent};
  Part others{
      figures.empty() ? "" : fmt::format("{}", fmt::join(figures.begin() + 1, figures.end(), "  ")),
      0};
  Part rate{speed, 12, Style::dim};
  Part left{time_left, 11, Style::dim};

  // The last column stays free, since a line that fills it may wrap.
  if (terminal.columns <= kIndent) return {};
  const size_t columns = terminal.columns - kIndent - 1;
  const size_t bar_columns = std::min<size_t>(columns / 6, 30);
  size_t room = columns - bar_columns;
  for (Part* part : {&count, &left, &lead, &spark, &rate, &others}) {
    part->width = std::max(part->width, display_width(part->text));
    part->is_shown = !part->text.empty() && part->width + 2 <= room;
    if (part->is_shown) room -= part->width + 2;
  }

  const auto filled =
      static_cast<size_t>(step * static_cast<std::int64_t>(bar_columns) / max_steps);
  std::string line = std::string(kIndent, ' ') +
                     terminal.paint(repeated_glyph("━", filled), Style::accent) +
                     terminal.paint(repeated_glyph("─", bar_columns - filled), Style::dim);
  for (const Part* part : {&count, &lead, &spark, &others, &rate, &left}) {
    if (!part->is_shown) continue;
    line += "  " + terminal.paint(part->text, part->style);
    line.append(part->width - display_width(part->text), ' ');
  }
  return line;
}

}  // namespace kbit::train
