// AWQ checkpoints, in AutoAWQ's GEMM layout. layouts/qweight.h has the tensors and the formula.
// `qweight` is [K, N/8]. In it and in `qzeros`, the nibbles of word j hold, from the lowest on, the
// outputs 8j + (0, 2, 4, 6, 1, 3, 5, 7).
#pragma once

#include <memory>

#include "model/formats/layouts/qweight.h"

namespace kbit {

extern const QweightLayout kAwqLayout;

std::shared_ptr<const CheckpointFormat> read_awq_format(const Config& config);

}  // namespace kbit
