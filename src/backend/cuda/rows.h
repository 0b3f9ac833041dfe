// How kernels and cuBLASLt are told where an array is.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/dtype.h"

namespace kbit::cuda {

constexpr int float_bytes(DType dtype) {
  return dtype == DType::float32 ? 4 : 2;
}

/// Rows of float32, bfloat16 or float16 in the device's memory. A stride of 0 repeats one row.
struct Rows {
  std::byte* data = nullptr;
  std::int64_t stride = 0;
  DType dtype = DType::float32;

  constexpr explicit operator bool() const { return data != nullptr; }
  constexpr std::byte* at(std::int64_t row, std::int64_t col) const {
    return data + (row * stride + col) * float_bytes(dtype);
  }
  constexpr Rows from(std::int64_t row, std::int64_t col) const {
    return {at(row, col), stride, dtype};
  }
};

inline constexpr int kWarpLanes = 32;
/// The size of a thread block, unless its kernel says otherwise.
inline constexpr int kBlockThreads = 256;
inline constexpr int kBlockWarps = kBlockThreads / kWarpLanes;
/// Threads move this many neighbouring values at once.
inline constexpr int kVecSize = 8;

}  // namespace kbit::cuda
