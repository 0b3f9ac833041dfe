#pragma once

#include <string>

#include "base/terminal.h"
#include "kbit/train.h"

namespace kbit::cli {

/// Returns a classifier's confusion matrix as text, with a row for each true class.
std::string confusion_table(const RowEvaluation& result, const Terminal& terminal);

}  // namespace kbit::cli
