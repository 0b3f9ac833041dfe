// MXFP4 as gpt-oss is published. Only the experts are quantized, and each stack NAME is two
// tensors:
//
//   NAME_blocks  uint8 [experts, N, K/32, 16]   E2M1 codes, with the even column in the low nibble
//   NAME_scales  uint8 [experts, N, K/32]       E8M0
#pragma once

#include <memory>

#include "model/formats/checkpoint_format.h"

namespace kbit {

std::shared_ptr<const CheckpointFormat> read_mxfp4_format(const Config& config);

}  // namespace kbit
