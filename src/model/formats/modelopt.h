// Checkpoints of NVIDIA's ModelOpt. In NVFP4, `weight` is uint8 [N, K/2] with two E2M1 codes in a
// byte, `weight_scale` is E4M3 [N, K/16], and `weight_scale_2` multiplies the whole matrix. In FP8,
// `weight` is E4M3 [N, K], and `weight_scale` is for the matrix, for each row or for each block.
#pragma once

#include <memory>

#include "model/formats/checkpoint_format.h"

namespace kbit {

std::shared_ptr<const CheckpointFormat> read_modelopt_format(const Config& config);

}  // namespace kbit
