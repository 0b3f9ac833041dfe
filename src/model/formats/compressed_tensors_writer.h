// Writes W4A16 and FP8 as compressed-tensors, which vLLM and transformers load. For N outputs, K
// inputs and groups of G:
//
//   W4A16  weight_packed  int32 [N, K/8]   column k is nibble k % 8 of word k / 8, and holds q + 8
//          weight_scale   [N, K/G]         in the model's dtype
//          weight_shape   int64 [2]        N and K
//   FP8    weight         E4M3 [N, K]
//          weight_scale   [N, 1]           in the model's dtype
#pragma once

#include <cstdint>

#include "formats/checkpoint_writer.h"
#include "model/loading/plan.h"
#include "quant/quantized_source.h"

namespace kbit {

/// Writes the weight of a W4A16 or FP8 module. Returns false if a scale is infinite or NaN.
[[nodiscard]] bool write_compressed(CheckpointWriter& writer, const ModulePlan& module,
                                    const quant::QuantizedSource& weight);
/// The bytes that `write_compressed` writes.
std::uint64_t compressed_bytes(const ModulePlan& module);

/// The `quantization_config` of a plan whose quantized modules are all W4A16, or all FP8.
Json compressed_tensors_config(const LoadPlan& plan);

}  // namespace kbit
