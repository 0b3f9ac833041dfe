#pragma once

#include <span>
#include <string>

#include "kbit/train.h"

namespace kbit::cli {

/// Prints the result of `kbit eval --data`. `names` are the models as the user gave them.
void print_row_evaluations(std::span<const std::string> names,
                           std::span<const RowEvaluation> results, const RowEvalOptions& options,
                           bool as_json);

}  // namespace kbit::cli
