#pragma once

#include "backend/cpu/kernels.h"

namespace kbit::cpu {

/// Whether two sets of kernels give the same bits in each integer matmul. It takes milliseconds.
bool multiply_alike(const Kernels& first, const Kernels& second);

}  // namespace kbit::cpu
