#pragma once

#include "nn/mode.h"
#include "nn/norm.h"

namespace kbit {

/// Applies `norm` to each head of `x` by itself. `x` is [tokens, heads * the norm's size].
Value normalize_each_head(const Normalization& norm, const Value& x, const Mode& mode);

}  // namespace kbit
