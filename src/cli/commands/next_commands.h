#pragma once

#include <string>

#include "base/terminal.h"
#include "kbit/train.h"

namespace kbit::cli {

/// Returns lines with the commands that usually follow a run. They can be pasted as they are.
std::string next_commands(const TrainOptions& options, const TrainResult& result,
                          const Terminal& terminal);

}  // namespace kbit::cli
