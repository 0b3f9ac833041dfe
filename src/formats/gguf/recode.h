// Stores new weights in quantized blocks by changing only their codes.
//
// A merged weight is a point on its block's grid plus a small update. Quantizing it afresh would
// move the grid and add a second rounding error, and round-to-nearest would undo the update. So the
// blocks keep their scales, and each weight is rounded stochastically between its two nearest
// levels.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "formats/gguf/types.h"

namespace kbit::gguf {

/// Rounds `values` into `blocks`, which hold the weights that they came from in a quantized `type`,
/// and replaces each value with its dequantized one. `first` is the number of the first value in
/// its matrix. If the values have moved far out of the blocks' range, they are quantized afresh
/// after all, provided that kbit has a quantizer for the type.
void recode(Type type, std::span<float> values, std::byte* blocks, std::int64_t first);

}  // namespace kbit::gguf
