// Reading compressed-tensors checkpoints. layouts/row_major.h has the formula. A module has
// `weight_scale`, and its codes in one of these forms:
//
//   pack-quantized              weight_packed  int32 [N, ⌈K·bits/32⌉], biased by 2^(bits - 1)
//   int-quantized               weight         int8  [N, K]
//   float-quantized, mxfp8      weight         E4M3  [N, K]
//   nvfp4, mxfp4                weight_packed  uint8 [N, K/2], with two E2M1 codes in a byte
//
// Asymmetric integers add `weight_zero_point`, and activation ordering adds `weight_g_idx`. NVFP4
// adds `weight_global_scale`, which divides the scales.
#pragma once

#include <memory>

#include "model/formats/checkpoint_format.h"

namespace kbit {

std::shared_ptr<const CheckpointFormat> read_compressed_tensors_format(const Config& config);

}  // namespace kbit
