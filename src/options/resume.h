#pragma once

#include <string>
#include <utility>
#include <vector>

#include "kbit/train.h"

namespace kbit::options {

/// Returns the keywords and values of the options that checkpoints record directly. `Resume` says
/// which those are. An adapter that is trained further keeps its own LoRA settings, so those
/// options count only if `is_new_adapter`.
std::vector<std::pair<std::string, std::string>> recorded_options(TrainOptions options,
                                                                  bool is_new_adapter);

}  // namespace kbit::options
