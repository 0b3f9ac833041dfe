// One block of a strip, times a tile of tokens, in integer arithmetic. See product.h for what a
// format of blocks provides.
#pragma once

#include "backend/cpu/kernels/activations.h"
#include "backend/cpu/kernels/vector_math.h"

namespace kbit::cpu {

/// Adds one block's products to `sums`. `words(j, v, even, odd)` gives the bytes of vector `v` that
/// meet the even and the odd values among the j-th eight: signed ones if Signed, else offset by
/// kTableZero. Integer sums are exact, so every format and tile size gives the same bits.
template <class V, bool Signed, int T, class Words, class Scales>
KBIT_INLINE void add_integer_block(const Words& words, const Scales& scales,
                                   const QuantizedBlock* x, typename V::F (&sums)[T][2]) {
  using I = typename V::I;
  // Full-range bytes would overflow narrow sums, so those are widened after every product.
  constexpr bool kWidenEach = V::kNarrowSums && Signed;

  I totals[T][2];
  I dots[T][2];
  const auto step = [&](const I(&w)[2], int half, int at) __attribute__((always_inline)) {
    KBIT_UNROLL
    for (int t = 0; t < T; ++t) {
      const I values = V::splat_word(x[t].values + at);
      KBIT_UNROLL
      for (int v = 0; v < 2; ++v) {
        if constexpr (kWidenEach) {
          const I pairs = V::dot(V::splat_int(0), V::copy_byte_signs(w[v], w[v]),
                                 V::copy_byte_signs(values, w[v]));
          dots[t][v] = V::add(dots[t][v], V::widen(pairs, V::splat_word(&x[t].scale[half])));
        } else if constexpr (Signed) {
          dots[t][v] = V::dot(dots[t][v], V::bias_bytes(w[v]), values);
        } else {
          dots[t][v] = V::dot(dots[t][v], w[v], values);
        }
      }
    }
  };

  KBIT_UNROLL
  for (int half = 0; half < 2; ++half) {
    if (half == 0 || (V::kNarrowSums && !kWidenEach)) {
      KBIT_UNROLL
      for (int t = 0; t < T; ++t) {
        if constexpr (kWidenEach) {
          dots[t][0] = V::splat_int(0);
        } else if constexpr (V::kNarrowSums) {
          dots[t][0] = V::splat_word(&x[t].start[half]);
        } else {
          dots[t][0] = V::splat_int(x[t].start[0] + x[t].start[1]);
        }
        dots[t][1] = dots[t][0];
      }
    }
    KBIT_UNROLL
    for (int j = 4 * half; j < 4 * half + 4; ++j) {
      step({words.even(j, 0), words.even(j, 1)}, half, 8 * j);
      step({words.odd(j, 0), words.odd(j, 1)}, half, 8 * j + 4);
    }
    if constexpr (V::kNarrowSums && !kWidenEach) {
      KBIT_UNROLL
      for (int t = 0; t < T; ++t) {
        KBIT_UNROLL
        for (int v = 0; v < 2; ++v) {
          const I wide = V::widen(dots[t][v], V::splat_word(&x[t].scale[half]));
          totals[t][v] = half == 0 ? wide : V::add(totals[t][v], wide);
        }
      }
    }
  }

  KBIT_UNROLL
  for (int v = 0; v < 2; ++v) {
    const auto scale = V::load(scales + v * V::kLanes);
    KBIT_UNROLL
    for (int t = 0; t < T; ++t) {
      if constexpr (!V::kNarrowSums) {
        const auto both = scale * V::as_float(V::splat_word(&x[t].scale[0]));
        sums[t][v] = V::fma(V::to_float(dots[t][v]), both, sums[t][v]);
      } else {
        sums[t][v] = V::fma(V::to_float(kWidenEach ? dots[t][v] : totals[t][v]), scale, sums[t][v]);
      }
    }
  }
}

/// Vector `v` of the strip's word number `word`.
template <class V>
KBIT_INLINE typename V::I load_word(const std::byte* block, int word, int v) {
  return V::load_ints(block + (2 * word + v) * sizeof(typename V::I));
}

/// Blocks with a byte for each weight, and then scales.
template <class V, bool Signed, class Scale>
struct ByteBlocks {
  using F = typename V::F;
  using Input = QuantizedBlock;
  static constexpr size_t kWordBytes = size_t{2} * V::kLanes * kBlock;
  static constexpr size_t kBytes = kWordBytes + 2 * V::kLanes * sizeof(Scale);
  static constexpr int kDirectTokens = V::kTileTokens;
  using Unpacked = ByteBlocks;

  struct Words {
    const std::byte* block;
    KBIT_INLINE auto even(int j, int v) const { return load_word<V>(block, 2 * j, v); }
    KBIT_INLINE auto odd(int j, int v) const { return load_word<V>(block, 2 * j + 1, v); }
  };

  explicit ByteBlocks(const PackedMatrix& /*matrix*/) {}

  static const Scale* scales(const std::byte* block) {
    return reinterpret_cast<const Scale*>(block + kWordBytes);
  }

  template <int T>
  KBIT_INLINE void add(const std::byte* block, const Input* x, F (&sums)[T][2]) const {
    add_integer_block<V, Signed>(Words{block}, scales(block), x, sums);
  }

  KBIT_INLINE F column(const std::byte* block, int k, int v) const {
    const auto word = load_word<V>(block, k / 8 * 2 + k % 2, v);
    const auto weights = V::shift_right(V::shift_left(word, 24 - k % 8 / 2 * 8), 24);
    return V::to_float(weights) * V::load(scales(block) + v * V::kLanes);
  }
};

/// The code book's values for column `k` of a block of codes.
template <class V>
KBIT_INLINE typename V::F code_column(const std::byte* block, const float* values, int k, int v) {
  return V::template look_up<16>(values,
                                 V::shift_right(load_word<V>(block, k / 8, v), (k % 8 ^ 1) * 4));
}

/// Layout::codes.
template <class V>
struct CodeBlocks {
  using F = typename V::F;
  using I = typename V::I;
  using Input = QuantizedBlock;
  static constexpr size_t kWordBytes = size_t{V::kLanes} * kBlock;
  static constexpr size_t kBytes = kWordBytes + 2 * V::kLanes * sizeof(Float16);
  static constexpr int kDirectTokens = 4;
  using Unpacked = ByteBlocks<V, false, float>;

  struct Words {
    const std::byte* block;
    I table;
    KBIT_INLINE I look_up(I word) const {
      return V::look_up_bytes(table, V::bit_and(word, V::splat_int(0x0F0F0F0F)));
    }
    KBIT_INLINE I even(int j, int v) const {
      return look_up(V::shift_right(load_word<V>(block, j, v), 4));
    }
    KBIT_INLINE I odd(int j, int v) const { return look_up(load_word<V>(block, j, v)); }
  };

  explicit CodeBlocks(const PackedMatrix& matrix)
      : table(V::byte_table(matrix.table)), values(matrix.book->values) {}

  static const Float16* scales(const std::byte* block) {
    return reinterpret_cast<const Float16*>(block + kWordBytes);
  }

  template <int T>
  KBIT_INLINE void add(const std::byte* block, const Input* x, F (&sums)[T][2]) const {
    add_integer_block<V, false>(Words{block, table}, scales(block), x, sums);
  }

  KBIT_INLINE void unpack(const std::byte* block, std::byte* out) const {
    const Words words{block, table};
    for (int v = 0; v < 2; ++v) {
      KBIT_UNROLL
      for (int j = 0; j < 8; ++j) {
        V::store_ints(out + (4 * j + v) * sizeof(I), words.even(j, v));
        V::store_ints(out + (4 * j + 2 + v) * sizeof(I), words.odd(j, v));
      }
      V::store(reinterpret_cast<float*>(out + Unpacked::kWordBytes) + v * V::kLanes,
               V::load(scales(block) + v * V::kLanes));
    }
  }

  KBIT_INLINE F column(const std::byte* block, int k, int v) const {
    return code_column<V>(block, values, k, v) * V::load(scales(block) + v * V::kLanes);
  }

  I table;
  const float* values;
};

}  // namespace kbit::cpu
