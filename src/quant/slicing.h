// Shards of a matrix that was quantized whole. They dequantize to exactly its values.
#pragma once

#include <span>

#include "base/range.h"
#include "quant/four_bit.h"
#include "quant/int8.h"

namespace kbit::quant {

/// The largest block that no cut, and no end of a row, falls inside.
int sliced_block_size(int block_size, std::int64_t all_cols, Range cols);

/// Copies some columns of some runs of rows. Scales are repeated if the blocks become smaller.
FourBitMatrix slice(const FourBitMatrix& whole, std::span<const Range> rows, Range cols);
/// Rows keep their scales, and end in `padding` more columns of zeros.
Int8Matrix slice(const Int8Matrix& whole, std::span<const Range> rows, Range cols,
                 std::int64_t padding);

}  // namespace kbit::quant
