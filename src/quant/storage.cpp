#include "quant/storage.h"

#include <numeric>

#include "base/error.h"
#include "quant/four_bit.h"
#include "quant/symmetric.h"

namespace kbit {

std::string_view name_of(Storage storage) {
  if (is_four_bit(storage)) return storage == Storage::nf4 ? "nf4" : "fp4";
  if (storage == Storage::w4a16) return "w4a16";
  if (storage == Storage::fp8) return "fp8";
  if (storage == Storage::other) return "other";
  return storage == Storage::int8 ? "int8" : name_of(dtype_of(storage));
}

bool is_four_bit(Storage storage) {
  return storage == Storage::nf4 || storage == Storage::fp4;
}

bool is_bitsandbytes(Storage storage) {
  return is_four_bit(storage) || storage == Storage::int8;
}

bool is_symmetric(Storage storage) {
  return storage == Storage::w4a16 || storage == Storage::fp8;
}

bool is_quantized(Storage storage) {
  return storage < Storage::float32 || storage > Storage::float16;
}

bool has_block_size(Storage storage) {
  return is_four_bit(storage) || storage == Storage::w4a16;
}

bool allows_block_size(Storage storage, int size) {
  if (storage == Storage::w4a16) return size > 0 && size % quant::kMinGroupSize == 0;
  return quant::is_block_size(size);
}

bool has_quant_methods(Storage storage) {
  return is_four_bit(storage) || is_symmetric(storage);
}

Storage storage_of(DType dtype) {
  KBIT_CHECK(is_weight_type(dtype));
  if (dtype == DType::float32) return Storage::float32;
  return dtype == DType::bfloat16 ? Storage::bfloat16 : Storage::float16;
}

DType dtype_of(Storage storage) {
  if (storage == Storage::float32) return DType::float32;
  if (storage == Storage::bfloat16) return DType::bfloat16;
  KBIT_CHECK(storage == Storage::float16);
  return DType::float16;
}

QuantScheme scheme_of(Storage storage, int block_size, std::int64_t cols) {
  const auto row = static_cast<int>(cols);
  // The blocks of bitsandbytes may straddle rows.
  if (is_four_bit(storage))
    return {storage == Storage::nf4 ? Codes::nf4 : Codes::fp4, 4, std::gcd(row, block_size)};
  if (storage == Storage::int8) return {Codes::llm_int8, 8, row};
  if (storage == Storage::w4a16) return {Codes::integer, 4, block_size};
  if (storage == Storage::fp8) return {Codes::e4m3, 8, row};
  KBIT_CHECK(!is_quantized(storage));
  return {};
}

}  // namespace kbit
