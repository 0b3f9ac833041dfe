#pragma once

#include "cli/commands/answerer.h"

namespace kbit::cli {

/// Answers what the user types at the terminal, until /exit or the end of the input.
void chat(Answerer& answerer);

}  // namespace kbit::cli
