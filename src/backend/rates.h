// Measures a back end's matmul speed, in multiply-adds/s. Each measurement takes about 0.1 s.
#pragma once

#include "backend/backend.h"

namespace kbit {

/// Times the forward and backward matmuls with a part of a matrix of this format.
double measure_matmul_rate(Backend& backend, MatrixFormat format);
/// Times a float32 matmul with the shape of a LoRA factor.
double measure_lora_rate(Backend& backend);

}  // namespace kbit
