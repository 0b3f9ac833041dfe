// Element types, and conversions between the floating ones.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

namespace kbit {

enum class DType {
  boolean,
  uint8,
  uint16,
  uint32,
  uint64,
  int8,
  int16,
  int32,
  int64,
  float8_e4m3,
  float8_e5m2,
  float8_e8m0,
  float16,
  bfloat16,
  float32,
  float64,
};

/// Returns the size of one element in bytes.
size_t size_of(DType dtype);
/// Returns PyTorch's name for the type, such as "bfloat16".
std::string_view name_of(DType dtype);
std::optional<DType> dtype_named(std::string_view name);
/// Whether `dtype` is float32, bfloat16 or float16, the types that `convert` accepts.
bool is_weight_type(DType dtype);

struct Float16 {
  std::uint16_t bits;
};

struct BFloat16 {
  std::uint16_t bits;
};

// Narrowing conversions round to nearest, ties to even. These functions are not inline, because
// kernels compiled for different instruction sets call them.
float to_float(Float16 value);
float to_float(BFloat16 value);
Float16 to_float16(float value);
BFloat16 to_bfloat16(float value);
float through_float16(float value);

/// Converts `count` elements between weight types. Neither side need be aligned.
void convert(const void* source, DType from, void* target, DType to, size_t count);
/// Stores `values` as `dtype` at `target`, and replaces `values` with the rounded results.
void round_into(std::span<float> values, DType dtype, void* target);

}  // namespace kbit
