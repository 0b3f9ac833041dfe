// What a finished run says about itself.
#pragma once

#include <string>

#include "train/run_state.h"

namespace kbit::train {

/// Writes README.md, a model card, and the plot `loss.svg` that it shows.
void write_report(const fs::path& folder, const std::string& base_model, const RunState& state);

}  // namespace kbit::train
