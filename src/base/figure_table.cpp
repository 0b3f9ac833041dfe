#include "base/figure_table.h"

#include <algorithm>
#include <cmath>

#include <fmt/core.h>

#include "base/table.h"

namespace kbit {
namespace {

std::string interval_text(const Estimate& estimate) {
  if (!std::isfinite(estimate.high - estimate.low)) return "too few rows";
  return fmt::format("{:.3f} to {:.3f}", estimate.low, estimate.high);
}

std::vector<TextTable::Cell> figure_cells(const std::string& model, const Figure& figure) {
  std::vector<TextTable::Cell> cells{model,
                                     figure.rows > 0 ? fmt::format("{:.3f}", figure.value) : "none",
                                     {interval_text(figure), Style::dim}};
  if (!figure.difference) return cells;
  const Difference& change = *figure.difference;
  const bool is_better = change.verdict == "better";
  const bool is_clear = is_better || change.verdict == "worse";
  cells.emplace_back(fmt::format("{:+.3f}", change.value));
  cells.emplace_back(interval_text(change), Style::dim);
  cells.emplace_back(change.verdict, !is_clear   ? Style::plain
                                     : is_better ? Style::good
                                                 : Style::bad);
  return cells;
}

}  // namespace

std::string figure_table(std::span<const ModelFigures> models, const Terminal& terminal) {
  TextTable table("lrlrll");
  const std::vector<Figure>& firsts = models.front().figures;
  for (const Figure& first : firsts) {
    std::vector<std::vector<TextTable::Cell>> lines;
    std::vector<std::string> header{
        first.name == "mean_token_accuracy" ? "token accuracy" : first.name, "mean",
        "95% interval"};
    bool has_difference = false;
    for (const auto& [model, figures] : models) {
      const auto figure = std::ranges::find(figures, first.name, &Figure::name);
      if (figure == figures.end()) continue;
      lines.push_back(figure_cells(model, *figure));
      has_difference = has_difference || figure->difference;
    }
    if (has_difference) header.insert(header.end(), {"change", "95% interval", "verdict"});
    if (&first != &firsts.front()) table.add_row({""});
    table.add_header(header);
    for (const std::vector<TextTable::Cell>& line : lines) table.add_row(line);
  }
  return table.render(terminal);
}

}  // namespace kbit
