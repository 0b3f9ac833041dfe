// 8-wide vectors: loads and stores of eight neighbouring values, whatever their type and alignment.
#pragma once

#include <ptx.h>

#include "backend/cuda/kernels/reduce.h"
#include "backend/cuda/rows.h"

namespace kbit::cuda {

struct Vec8 {
  float values[kVecSize];

  constexpr float& operator[](int i) { return values[i]; }
  constexpr float operator[](int i) const { return values[i]; }
};

/// Calls `visit` with 0 to Count - 1, unrolled, so that arrays stay in registers.
template <int Count = kVecSize, class Visitor>
KBIT_DEVICE void each(const Visitor& visit) {
  KBIT_UNROLL
  for (int i = 0; i < Count; ++i) visit(i);
}

KBIT_DEVICE std::uint32_t pack_as(DType half, float first, float second) {
  return half == DType::float16 ? pack<Float16>(first, second) : pack<BFloat16>(first, second);
}
KBIT_DEVICE float unpack_as(DType half, std::uint32_t word) {
  return half == DType::float16 ? unpack<Float16>(word) : unpack<BFloat16>(word);
}
KBIT_DEVICE float rounded(float value, DType dtype) {
  return dtype == DType::float32 ? value : unpack_as(dtype, pack_as(dtype, value, 0));
}

KBIT_DEVICE float load_value(const Rows& rows, std::int64_t row, std::int64_t col) {
  const std::byte* place = rows.at(row, col);
  if (rows.dtype == DType::float32) return *reinterpret_cast<const float*>(place);
  return unpack_as(rows.dtype, *reinterpret_cast<const std::uint16_t*>(place));
}

KBIT_DEVICE void store_value(const Rows& rows, std::int64_t row, std::int64_t col, float value) {
  std::byte* place = rows.at(row, col);
  if (rows.dtype == DType::float32) {
    *reinterpret_cast<float*>(place) = value;
  } else {
    *reinterpret_cast<std::uint16_t*>(place) =
        static_cast<std::uint16_t>(pack_as(rows.dtype, value, 0));
  }
}

KBIT_DEVICE bool is_aligned(const void* place) {
  return reinterpret_cast<std::uintptr_t>(place) % sizeof(Words) == 0;
}

KBIT_DEVICE Vec8 load_aligned(const std::byte* place, DType dtype) {
  Vec8 vec;
  const Words first = *reinterpret_cast<const Words*>(place);
  if (dtype == DType::float32) {
    const Words second = reinterpret_cast<const Words*>(place)[1];
    each([&](int i) { vec[i] = as_float(i < 4 ? first[i % 4] : second[i % 4]); });
  } else if (dtype == DType::float16) {
    each([&](int i) { vec[i] = unpack<Float16>(first[i / 2] >> i % 2 * 16); });
  } else {
    each([&](int i) { vec[i] = unpack<BFloat16>(first[i / 2] >> i % 2 * 16); });
  }
  return vec;
}

/// Columns from `cols` on, and absent rows, read as zeros.
KBIT_DEVICE Vec8 load_vec8(const Rows& rows, std::int64_t row, int col, int cols) {
  Vec8 vec{};
  if (!rows) return vec;
  if (col + kVecSize <= cols && is_aligned(rows.at(row, col)))
    return load_aligned(rows.at(row, col), rows.dtype);
  each([&](int i) {
    if (col + i < cols) vec[i] = load_value(rows, row, col + i);
  });
  return vec;
}

KBIT_DEVICE void store_aligned(std::byte* place, DType dtype, const Vec8& vec) {
  Words words;
  if (dtype == DType::float32) {
    each<4>([&](int i) { words[i] = as_word(vec[4 + i]); });
    reinterpret_cast<Words*>(place)[1] = words;
    each<4>([&](int i) { words[i] = as_word(vec[i]); });
  } else if (dtype == DType::float16) {
    each<4>([&](int i) { words[i] = pack<Float16>(vec[2 * i], vec[2 * i + 1]); });
  } else {
    each<4>([&](int i) { words[i] = pack<BFloat16>(vec[2 * i], vec[2 * i + 1]); });
  }
  *reinterpret_cast<Words*>(place) = words;
}

/// Stores the values that lie before column `cols`.
KBIT_DEVICE void store_vec8(const Rows& rows, std::int64_t row, int col, int cols,
                            const Vec8& vec) {
  if (col + kVecSize <= cols && is_aligned(rows.at(row, col)))
    return store_aligned(rows.at(row, col), rows.dtype, vec);
  each([&](int i) {
    if (col + i < cols) store_value(rows, row, col + i, vec[i]);
  });
}

struct Cell {
  int row;
  int col;
};

/// This thread's place, in a grid with a thread for every eight values. Its row may lie past the
/// last.
KBIT_DEVICE Cell own_vec8(int cols) {
  const auto index = static_cast<std::uint32_t>(flat_index());
  const auto vectors = static_cast<std::uint32_t>((cols + kVecSize - 1) / kVecSize);
  return {static_cast<int>(index / vectors), static_cast<int>(index % vectors) * kVecSize};
}

/// Calls `visit(col)` for this thread's part of a row, eight values at a time.
template <class ThreadGroup, class Visitor>
KBIT_DEVICE void for_each_vec8(const ThreadGroup& /*threads*/, int cols, const Visitor& visit) {
  for (int col = ThreadGroup::rank() * kVecSize; col < cols; col += ThreadGroup::kSize * kVecSize)
    visit(col);
}

}  // namespace kbit::cuda
