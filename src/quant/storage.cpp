#include "quant/storage.h"

#include "base/error.h"

namespace kbit {

std::string_view name_of(Storage storage) {
  if (is_four_bit(storage)) return storage == Storage::nf4 ? "nf4" : "fp4";
  return storage == Storage::int8 ? "int8" : name_of(dtype_of(storage));
}

bool is_four_bit(Storage storage) {
  return storage == Storage::nf4 || storage == Storage::fp4;
}

bool is_quantized(Storage storage) {
  return is_four_bit(storage) || storage == Storage::int8;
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

}  // namespace kbit
