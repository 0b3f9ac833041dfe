// FP8 checkpoints, as DeepSeek, Qwen and transformers write them. `weight` is E4M3 [N, K], and
// `weight_scale_inv` or `weight_scale` has a scale for each block of `weight_block_size`, for each
// row, or for the whole matrix. Under either name, the weight is the code times the scale. MXFP8
// has blocks of 1×32 and E8M0 scales.
#pragma once

#include <memory>

#include "model/formats/checkpoint_format.h"

namespace kbit {

std::shared_ptr<const CheckpointFormat> read_fp8_format(const Config& config);

}  // namespace kbit
