// The integer block formats of the GEMV and GEMM: one block of a panel times a tile of tokens.
//
//   sums[t][n] += weight scale[n] · activation scale[t] · Σₖ w[n][k] · q[t][k],   k < 64
//
// w is an int8 weight, or a 4-bit code that a byte shuffle has looked up in an integer code table.
// x86 multiplies unsigned by signed bytes, so w carries a zero point, which the accumulator's
// initial value cancels. VNNI, AMX and NEON accumulate in int32. AVX2 and plain AVX-512 accumulate
// in int16: see quantize_activations.h. gemm_gemv.h lists what a block format provides.
#pragma once

#include "backend/cpu/kernels/matmul/amx.h"
#include "backend/cpu/kernels/matmul/quantize_activations.h"
#include "backend/cpu/kernels/vector_math.h"

namespace kbit::cpu {

template <class V>
KBIT_INLINE typename V::I splat_byte(int value) {
  return V::splat_int(static_cast<std::int32_t>(0x01010101U * value));
}

/// How many panels the GEMM's microkernel spans. With 32 registers, two have room for their integer
/// sums. That takes 10 loads for 24 dot products instead of 16, which an Ice Lake cannot keep up
/// with.
template <class V>
inline constexpr int kTilePanels = V::kLanes == 16 && !V::kInt16Sums && !HasAmx<V> ? 2 : 1;

/// Adds one block's products to `sums`. `Words::even(j, v)` and `odd` give the weights of vector
/// `v` for the even and the odd columns among the j-th eight: signed bytes if Signed, and otherwise
/// offset by kZeroPoint. There are Parts (1 or 2) sets of scales. Integer sums are exact, so every
/// format and tile size gives the same bits.
template <class V, bool Signed, int Parts, int T>
class IntegerBlock {
 public:
  template <class Words, class Scale, class Tick>
  KBIT_INLINE static void add(const Words& words, const Scale* scales, const QuantizedBlock* x,
                              typename V::F (&sums)[T][2], const Tick& tick) {
    KBIT_UNROLL
    for (int part = 0; part < Parts; ++part) {
      I totals[T][2];
      if constexpr (V::kInt16Sums) {
        int16_totals(words, x, part, totals, tick);
      } else {
        each([&](int t, int v) KBIT_LAMBDA { totals[t][v] = start_of(x[t], part); });
        add_eights<8 / Parts>(words, x, part * 4, totals, tick);
      }
      const Scale* own = scales + part * 2 * V::kLanes;
      const typename V::F scale[2] = {V::load(own), V::load(own + V::kLanes)};
      each([&](int t, int v) KBIT_LAMBDA {
        auto factor = scale[v];
        if constexpr (!V::kInt16Sums) factor = factor * V::as_float(V::splat_word(&x[t].scale[0]));
        sums[t][v] = V::fma(V::to_float(totals[t][v]), factor, sums[t][v]);
      });
    }
  }

  /// Adds a block of each of two panels, with int32 sums, to the rows of `out`, or replaces them if
  /// `is_first`.
  template <class Words, class Scale>
  KBIT_INLINE static void add_pair(const Words& words, const Scale* const (&scales)[2],
                                   const QuantizedBlock* x, float* out, std::int64_t stride,
                                   bool is_first) {
    KBIT_UNROLL
    for (int part = 0; part < Parts; ++part) {
      I totals[T][4];
      each<4>([&](int t, int v) KBIT_LAMBDA { totals[t][v] = start_of(x[t], part); });
      add_eights<8 / Parts>(words, x, part * 4, totals, [](int) {});
      typename V::F scale[4];
      KBIT_UNROLL
      for (int v = 0; v < 4; ++v)
        scale[v] = V::load(scales[v / 2] + (part * 2 + v % 2) * V::kLanes);
      add_to_rows(
          totals, scale, [x](int t) KBIT_LAMBDA { return &x[t].scale[0]; }, out, stride,
          !is_first || part > 0);
    }
  }

  /// out (+)= totals * scale * the float at `token_scale(t)`, with a row for each token.
  template <int Vectors, class TokenScale>
  KBIT_INLINE static void add_to_rows(const typename V::I (&totals)[T][Vectors],
                                      const typename V::F (&scale)[Vectors],
                                      const TokenScale& token_scale, float* out,
                                      std::int64_t stride, bool adds) {
    const auto add_to = [&](const auto& before) KBIT_LAMBDA {
      KBIT_UNROLL
      for (int t = 0; t < T; ++t, out += stride) {
        // The compiler would work out all addresses long before, and spill them.
        asm volatile("" : "+r"(out));
        const auto own = V::as_float(V::splat_word(token_scale(t)));
        KBIT_UNROLL
        for (int v = 0; v < Vectors; ++v) {
          float* at = out + v * V::kLanes;
          V::store(at, V::fma(V::to_float(totals[t][v]), scale[v] * own, before(at)));
        }
      }
    };
    if (adds) return add_to([](const float* at) KBIT_LAMBDA { return V::load(at); });
    add_to([](const float*) KBIT_LAMBDA { return V::splat(0); });
  }

  /// Adds some eighths of a block to integer sums.
  template <int Eights, class Words, class Input, int Vectors, class Tick>
  KBIT_INLINE static void add_eights(const Words& words, const Input* x, int first,
                                     typename V::I (&dots)[T][Vectors], const Tick& tick) {
    if constexpr (requires { V::kDotsEights; }) {
      V::template dot_eights<Eights>(words, x, first, dots, tick);
    } else {
      KBIT_UNROLL
      for (int quad = 2 * first; quad < 2 * (first + Eights); ++quad) {
        if (quad % 2 == 0) tick(quad / 2);
        I w[Vectors];
        KBIT_UNROLL
        for (int v = 0; v < Vectors; ++v)
          w[v] = quad % 2 == 0 ? words.even(quad / 2, v) : words.odd(quad / 2, v);
        KBIT_UNROLL
        for (int t = 0; t < T; ++t) {
          KBIT_UNROLL
          for (int v = 0; v < Vectors; ++v) dots[t][v] = add_quad(dots[t][v], w[v], x[t], quad);
        }
      }
    }
  }

  /// The initial value of int32 sums, which cancels the zero point of the weights.
  KBIT_INLINE static typename V::I start_of(const QuantizedBlock& x, int part) {
    if constexpr (V::kZeroPoint == 0) return V::splat_int(0);
    if (Parts == 1) return V::splat_word(&x.start[0]);
    return V::splat_int(part == 0 ? static_cast<std::int32_t>(std::int64_t{x.start[0]} - x.start[1])
                                  : x.start[1]);
  }

  /// Calls `visit(t, v)` for each token and vector of a tile.
  template <int Vectors = 2, class Visitor>
  KBIT_INLINE static void each(const Visitor& visit) {
    KBIT_UNROLL
    for (int t = 0; t < T; ++t) {
      KBIT_UNROLL
      for (int v = 0; v < Vectors; ++v) visit(t, v);
    }
  }

 private:
  using I = typename V::I;

  /// int16 sums can hold half a block of code-table values, but full-range int8 weights would
  /// overflow them at once.
  template <class Words, class Tick>
  KBIT_INLINE static void int16_totals(const Words& words, const QuantizedBlock* x, int part,
                                       I (&totals)[T][2], const Tick& tick) {
    if constexpr (Signed) {
      each([&](int t, int v) KBIT_LAMBDA { totals[t][v] = V::splat_int(0); });
      add_eights<8 / Parts>(words, x, part * 4, totals, tick);
    } else {
      KBIT_UNROLL
      for (int half = part; half < part + 2 / Parts; ++half) {
        I dots[T][2];
        each([&](int t, int v) KBIT_LAMBDA { dots[t][v] = V::splat_word(&x[t].start[half]); });
        add_eights<4>(words, x, half * 4, dots, tick);
        each([&](int t, int v) KBIT_LAMBDA {
          const I wide = V::widen(dots[t][v], V::splat_word(&x[t].scale[half]));
          totals[t][v] = half == part ? wide : V::add(totals[t][v], wide);
        });
      }
    }
  }

  KBIT_INLINE static I add_quad(const I& dots, const I& weights, const QuantizedBlock& x,
                                int quad) {
    const I values = V::splat_word(x.values + 4 * quad);
    if constexpr (!Signed) {
      return V::dot(dots, weights, values);
    } else if constexpr (V::kInt16Sums) {
      return V::signed_dot(dots, weights, values, V::splat_word(&x.scale[quad / 8]));
    } else {
      return V::dot(dots, V::bias_bytes(weights), values);
    }
  }
};

/// Vector `v` of the panel's word number `word`.
template <class V>
KBIT_INLINE typename V::I load_word(const std::byte* block, int word, int v) {
  return V::load_ints(block + (2 * word + v) * sizeof(typename V::I));
}

/// The size of a block, which most formats know at compile time.
template <class Format>
KBIT_INLINE size_t block_bytes(const Format& format) {
  if constexpr (requires { Format::kBytes; }) {
    return Format::kBytes;
  } else {
    return format.bytes();
  }
}

/// Byte number `index` of each lane, with its sign.
template <class V>
KBIT_INLINE typename V::I byte_of(const typename V::I& word, int index) {
  return V::shift_right(V::shift_left(word, 24 - index * 8), 24);
}

/// Layout::int8, and what the GEMM unpacks other integer formats to: a byte for each weight, then
/// the scales.
template <class V, bool Signed, class Scale, int Parts>
struct ByteBlocks {
  using F = typename V::F;
  using Input = QuantizedBlock;
  static constexpr size_t kWordBytes = size_t{2} * V::kLanes * kBlock;
  static constexpr size_t kBytes = kWordBytes + Parts * 2 * V::kLanes * sizeof(Scale);
  static constexpr int kGemvTokens = V::kTileTokens;
  static constexpr bool kIsSigned = Signed;
  using Unpacked = ByteBlocks;

  struct Words {
    const std::byte* block;
    /// The block that holds vectors 2 and 3.
    const std::byte* next_panel = nullptr;
    KBIT_INLINE auto word(int quad, int v) const {
      return load_word<V>(v < 2 ? block : next_panel, quad, v % 2);
    }
    KBIT_INLINE auto even(int j, int v) const { return word(2 * j, v); }
    KBIT_INLINE auto odd(int j, int v) const { return word(2 * j + 1, v); }
  };

  explicit ByteBlocks(const PackedMatrix& /*matrix*/) {}

  static const Scale* scales(const std::byte* block) {
    return reinterpret_cast<const Scale*>(block + kWordBytes);
  }

  template <int T, class Tick>
  KBIT_INLINE void add(const std::byte* block, const Input* x, F (&sums)[T][2],
                       const Tick& tick) const {
    IntegerBlock<V, Signed, Parts, T>::add(Words{block}, scales(block), x, sums, tick);
  }

  template <int T>
  KBIT_INLINE static void add_pair(const Words& words, const Input* x, float* out,
                                   std::int64_t stride, bool is_first) {
    const Scale* const both[2] = {scales(words.block), scales(words.next_panel)};
    IntegerBlock<V, Signed, Parts, T>::add_pair(words, both, x, out, stride, is_first);
  }

  KBIT_INLINE F column(const std::byte* block, int k, int v) const {
    auto weights = byte_of<V>(load_word<V>(block, k / 8 * 2 + k % 2, v), k % 8 / 2);
    if constexpr (!Signed && V::kZeroPoint != 0)
      weights = V::add(V::bit_and(weights, V::splat_int(0xFF)), V::splat_int(-V::kZeroPoint));
    return V::to_float(weights) * V::load(scales(block) + v * V::kLanes);
  }
};

/// Dequantizes column `k` of a block of codes.
template <class V, int Parts, class Scale>
KBIT_INLINE typename V::F code_column(const std::byte* block, const Scale* scales,
                                      const float* values, int k, int v) {
  const auto codes = V::shift_right(load_word<V>(block, k >> 3, v), ((k & 7) ^ 1) * 4);
  return V::template look_up<16>(values, codes) *
         V::load(scales + ((Parts == 2 ? k >> 5 : 0) * 2 + v) * V::kLanes);
}

/// Layout::codes.
template <class V, int Parts>
struct CodeBlocks {
  using F = typename V::F;
  using I = typename V::I;
  using Input = QuantizedBlock;
  static constexpr size_t kWordBytes = size_t{V::kLanes} * kBlock;
  static constexpr size_t kBytes = kWordBytes + Parts * 2 * V::kLanes * sizeof(Float16);
  static constexpr int kGemvTokens = 4;
  using Unpacked = ByteBlocks<V, false, float, Parts>;

  struct Words {
    const std::byte* block;
    I table;
    I raised_table;
    KBIT_INLINE I look_up(int quad, I word) const {
      // FP4 has 60 or 120 steps, so its least value is 5 or 10 sixteenths of one.
      constexpr int kRaisedQuads = V::kInt16Sums ? 5 : 10;
      const bool is_raised = quad * kRaisedQuads % 16 < kRaisedQuads;
      return V::look_up_bytes(is_raised ? raised_table : table,
                              V::bit_and(word, V::splat_int(0x0F0F0F0F)));
    }
    KBIT_INLINE I even(int j, int v) const {
      return look_up(2 * j, V::shift_right(load_word<V>(block, j, v), 4));
    }
    KBIT_INLINE I odd(int j, int v) const { return look_up(2 * j + 1, load_word<V>(block, j, v)); }
  };

  explicit CodeBlocks(const PackedMatrix& matrix)
      : table(V::byte_table(matrix.table)),
        raised_table(V::byte_table(matrix.raised_table)),
        values(matrix.values) {}

  static const Float16* scales(const std::byte* block) {
    return reinterpret_cast<const Float16*>(block + kWordBytes);
  }

  template <int T, class Tick>
  KBIT_INLINE void add(const std::byte* block, const Input* x, F (&sums)[T][2],
                       const Tick& tick) const {
    IntegerBlock<V, false, Parts, T>::add(Words{block, table, raised_table}, scales(block), x, sums,
                                          tick);
  }

  KBIT_INLINE void unpack(const std::byte* block, std::byte* out) const {
    const Words words{block, table, raised_table};
    for (int v = 0; v < 2; ++v) {
      KBIT_UNROLL
      for (int j = 0; j < 8; ++j) {
        V::store_ints(out + (4 * j + v) * sizeof(I), words.even(j, v));
        V::store_ints(out + (4 * j + 2 + v) * sizeof(I), words.odd(j, v));
      }
    }
    for (int i = 0; i < Parts * 2 * V::kLanes; i += V::kLanes) {
      V::store(reinterpret_cast<float*>(out + Unpacked::kWordBytes) + i,
               V::load(scales(block) + i));
    }
  }

  KBIT_INLINE F column(const std::byte* block, int k, int v) const {
    return code_column<V, Parts>(block, scales(block), values, k, v);
  }

  I table;
  I raised_table;
  const float* values;
};

}  // namespace kbit::cpu
