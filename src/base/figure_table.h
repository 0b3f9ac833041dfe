#pragma once

#include <span>
#include <string>
#include <vector>

#include "base/terminal.h"
#include "kbit/figure.h"

namespace kbit {

struct ModelFigures {
  std::string model;
  std::vector<Figure> figures;
};

/// Returns a table with a block for each figure, and in it a line for each model: the mean, any
/// difference, their intervals and the verdict.
std::string figure_table(std::span<const ModelFigures> models, const Terminal& terminal);

}  // namespace kbit
