// AutoRound's own checkpoints. Their `packing_format` chooses one of the layouts of GPTQ and AWQ.
#pragma once

#include <memory>

#include "model/formats/checkpoint_format.h"

namespace kbit {

std::shared_ptr<const CheckpointFormat> read_auto_round_format(const Config& config);

}  // namespace kbit
