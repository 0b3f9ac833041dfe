// Prints the result of `eval --data`.
#pragma once

#include "kbit/train.h"

namespace kbit::cli {

void print_row_evaluation(const RowEvaluation& result, bool as_json);

}  // namespace kbit::cli
