#pragma once

#include <string_view>

#include "base/dtype.h"

namespace kbit {

/// How a module's weights are stored.
enum class Storage { nf4, fp4, int8, float32, bfloat16, float16 };

std::string_view name_of(Storage storage);
bool is_four_bit(Storage storage);
bool is_quantized(Storage storage);
/// These convert between unquantized storage and its element type.
Storage storage_of(DType dtype);
DType dtype_of(Storage storage);

}  // namespace kbit
