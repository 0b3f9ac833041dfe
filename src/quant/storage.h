#pragma once

#include <cstdint>
#include <string_view>

#include "base/dtype.h"
#include "quant/scheme.h"

namespace kbit {

/// How a module's weights are stored. Digests record these numbers, so they must not change.
enum class Storage {
  nf4,
  fp4,
  int8,
  float32,
  bfloat16,
  float16,
  /// Symmetric int4 in groups, and E4M3 with a scale for each row.
  w4a16,
  fp8,
  /// Any other quantization scheme, which kbit reads from a checkpoint but has no quantizer for.
  other,
};

std::string_view name_of(Storage storage);
/// Whether it is one of the two 4-bit types of bitsandbytes.
bool is_four_bit(Storage storage);
/// Whether it is one of those, or LLM.int8.
bool is_bitsandbytes(Storage storage);
/// Whether it is W4A16 or FP8, which kbit saves as compressed-tensors.
bool is_symmetric(Storage storage);
bool is_quantized(Storage storage);
/// Whether the user chooses how many weights have one scale, and whether this may be that number.
bool has_block_size(Storage storage);
bool allows_block_size(Storage storage, int size);
/// Whether scale search and calibration apply.
bool has_quant_methods(Storage storage);
/// These convert between unquantized storage and its element type.
Storage storage_of(DType dtype);
DType dtype_of(Storage storage);
/// The scheme that quantizing rows of `cols` columns to `storage` gives, which must not be `other`.
QuantScheme scheme_of(Storage storage, int block_size, std::int64_t cols);

}  // namespace kbit
