// The float32 block formats of the GEMV and GEMM: weights are dequantized or widened to float32,
// and multiplied by FMA. gemm_gemv.h lists what a block format provides.
#pragma once

#include "backend/cpu/kernels/matmul/integer_blocks.h"
#include "backend/cpu/kernels/vector_math.h"

namespace kbit::cpu {

struct FloatBlock {
  float values[kBlock];
};

/// A block format whose weights `Columns::column` converts to floats.
template <class V, class Columns>
struct FloatBlocks : Columns {
  using F = typename V::F;
  using Input = FloatBlock;
  using Columns::Columns;

  template <int T, class Tick>
  KBIT_INLINE void add(const std::byte* block, const Input* x, F (&sums)[T][2],
                       const Tick& tick) const {
    // Summing each block by itself keeps rounding errors from growing with the width.
    F dots[T][2];
    KBIT_UNROLL
    for (int t = 0; t < T; ++t) dots[t][0] = dots[t][1] = V::splat(0);
    for (int first = 0; first < kBlock; first += 8) {
      tick(first / 8);
      KBIT_UNROLL
      for (int i = 0; i < 8; ++i) {
        const F w[2] = {this->column(block, first + i, 0), this->column(block, first + i, 1)};
        KBIT_UNROLL
        for (int t = 0; t < T; ++t) {
          const F value = V::splat(x[t].values[first + i]);
          dots[t][0] = V::fma(w[0], value, dots[t][0]);
          dots[t][1] = V::fma(w[1], value, dots[t][1]);
        }
      }
    }
    KBIT_UNROLL
    for (int t = 0; t < T; ++t) {
      sums[t][0] = sums[t][0] + dots[t][0];
      sums[t][1] = sums[t][1] + dots[t][1];
    }
  }

  KBIT_INLINE void unpack(const std::byte* block, std::byte* out) const {
    for (int first = 0; first < kBlock; first += 8) {
      KBIT_UNROLL
      for (int i = 0; i < 16; ++i) {
        V::store(reinterpret_cast<float*>(out) + (2 * first + i) * V::kLanes,
                 this->column(block, first + i / 2, i % 2));
      }
    }
  }
};

/// Layout::float32 and Layout::float16.
template <class V, class Element>
struct PlainColumns {
  static constexpr size_t kBytes = size_t{2} * V::kLanes * kBlock * sizeof(Element);
  static constexpr int kGemvTokens = sizeof(Element) == 4 ? V::kTileTokens : 2;
  using Unpacked = FloatBlocks<V, PlainColumns<V, float>>;

  explicit PlainColumns(const PackedMatrix& /*matrix*/) {}

  KBIT_INLINE auto column(const std::byte* block, unsigned k, unsigned v) const {
    return V::load(reinterpret_cast<const Element*>(block) + size_t{2 * k + v} * V::kLanes);
  }
};

/// Layout::bfloat16.
template <class V>
struct PairedColumns {
  static constexpr size_t kBytes = size_t{2} * V::kLanes * kBlock * sizeof(BFloat16);
  static constexpr int kGemvTokens = 2;
  using Unpacked = FloatBlocks<V, PlainColumns<V, float>>;

  explicit PairedColumns(const PackedMatrix& /*matrix*/) {}

  KBIT_INLINE auto column(const std::byte* block, int k, int v) const {
    const auto pair = load_word<V>(block, k >> 1, v);
    return V::as_float((k & 1) == 0 ? V::shift_left(pair, 16)
                                    : V::bit_and(pair, V::splat_int(-0x10000)));
  }
};

/// Layout::exact_codes.
template <class V, int Parts>
struct CodeColumns {
  static constexpr size_t kWordBytes = size_t{V::kLanes} * kBlock;
  static constexpr size_t kBytes = kWordBytes + Parts * 2 * V::kLanes * sizeof(float);
  static constexpr int kGemvTokens = 1;
  using Unpacked = FloatBlocks<V, PlainColumns<V, float>>;

  explicit CodeColumns(const PackedMatrix& matrix)
      : values(matrix.values), rounding(matrix.rounding) {}

  KBIT_INLINE auto column(const std::byte* block, int k, int v) const {
    const auto* scales = reinterpret_cast<const float*>(block + kWordBytes);
    return Math<V>::round_to(rounding, code_column<V, Parts>(block, scales, values, k, v));
  }

  const float* values;
  DType rounding;
};

}  // namespace kbit::cpu
