// How fast a back end multiplies, in products of two numbers a second. Each takes about 0.1 s.
#pragma once

#include "backend/backend.h"

namespace kbit {

/// Forward and backward through a matrix of this format, of which only a part is made.
double measure_matmul_rate(Backend& backend, MatrixFormat format);
/// Through an adapter's narrow matrices.
double measure_lora_rate(Backend& backend);

}  // namespace kbit
