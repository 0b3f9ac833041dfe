#include "base/dtype.h"

#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <type_traits>

#include "base/error.h"

namespace kbit {
namespace {

struct DTypeFacts {
  std::string_view name;
  size_t size;
};

// The entries are in the order of the DType enum.
constexpr std::array<DTypeFacts, 16> kDTypes{{{"bool", 1},
                                              {"uint8", 1},
                                              {"uint16", 2},
                                              {"uint32", 4},
                                              {"uint64", 8},
                                              {"int8", 1},
                                              {"int16", 2},
                                              {"int32", 4},
                                              {"int64", 8},
                                              {"float8_e4m3fn", 1},
                                              {"float8_e5m2", 1},
                                              {"float8_e8m0fnu", 1},
                                              {"float16", 2},
                                              {"bfloat16", 2},
                                              {"float32", 4},
                                              {"float64", 8}}};

template <class Visitor>
void with_weight_type(DType dtype, const Visitor& visit) {
  KBIT_CHECK(is_weight_type(dtype));
  if (dtype == DType::float32) return visit(float{});
  if (dtype == DType::bfloat16) return visit(BFloat16{});
  return visit(Float16{});
}

template <class To, class From>
To convert_one(From value) {
  if constexpr (!std::is_same_v<From, float>) {
    return convert_one<To>(to_float(value));
  } else if constexpr (std::is_same_v<To, Float16>) {
    return to_float16(value);
  } else if constexpr (std::is_same_v<To, BFloat16>) {
    return to_bfloat16(value);
  } else {
    return value;
  }
}

/// The loop is vectorized only in a function of its own, where no store can alias its arguments.
template <class From, class To>
void convert_all(const void* source, void* target, size_t count) {
  for (size_t i = 0; i < count; ++i) {
    From value{};
    std::memcpy(&value, static_cast<const std::byte*>(source) + i * sizeof(From), sizeof(From));
    const To converted = convert_one<To>(value);
    std::memcpy(static_cast<std::byte*>(target) + i * sizeof(To), &converted, sizeof(To));
  }
}

}  // namespace

size_t size_of(DType dtype) {
  return kDTypes.at(static_cast<size_t>(dtype)).size;
}

std::string_view name_of(DType dtype) {
  return kDTypes.at(static_cast<size_t>(dtype)).name;
}

std::optional<DType> dtype_named(std::string_view name) {
  for (size_t i = 0; i < kDTypes.size(); ++i) {
    if (kDTypes[i].name == name) return static_cast<DType>(i);
  }
  return std::nullopt;
}

bool is_weight_type(DType dtype) {
  return dtype == DType::float32 || dtype == DType::bfloat16 || dtype == DType::float16;
}

float to_float(Float16 value) {
  const std::uint32_t sign = (value.bits & 0x8000U) << 16;
  const std::uint32_t rest = value.bits & 0x7FFFU;
  std::uint32_t bits = (rest << 13) + (112U << 23);
  if (rest >= 0x7C00) bits = rest << 13 | 0x7F800000U;
  if (rest < 0x0400) bits = std::bit_cast<std::uint32_t>(static_cast<float>(rest) * 0x1p-24F);
  return std::bit_cast<float>(sign | bits);
}

float to_float(BFloat16 value) {
  return std::bit_cast<float>(static_cast<std::uint32_t>(value.bits) << 16);
}

Float16 to_float16(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const std::uint32_t size = bits & 0x7FFFFFFFU;
  std::uint32_t rest = (size - (112U << 23) + 0xFFF + (size >> 13 & 1)) >> 13;
  // Adding 0.5 leaves exactly the bits of a subnormal, rounded by the hardware.
  if (size < 113U << 23) rest = std::bit_cast<std::uint32_t>(std::fabs(value) + 0.5F) & 0xFFFFU;
  if (size >= 143U << 23) rest = size > 0x7F800000U ? 0x7E00 : 0x7C00;
  return {static_cast<std::uint16_t>((bits >> 16 & 0x8000U) | rest)};
}

BFloat16 to_bfloat16(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  if (std::isnan(value)) return {static_cast<std::uint16_t>(bits >> 16 | 0x40)};
  return {static_cast<std::uint16_t>((bits + 0x7FFF + (bits >> 16 & 1)) >> 16)};
}

float through_float16(float value) {
  return to_float(to_float16(value));
}

void convert(const void* source, DType from, void* target, DType to, size_t count) {
  with_weight_type(from, [&]<class From>(From) {
    with_weight_type(to, [&]<class To>(To) { convert_all<From, To>(source, target, count); });
  });
}

void round_into(std::span<float> values, DType dtype, void* target) {
  convert(values.data(), DType::float32, target, dtype, values.size());
  if (dtype != DType::float32) convert(target, dtype, values.data(), DType::float32, values.size());
}

}  // namespace kbit
