// The bfloat16 block formats of the GEMV and GEMM, for instructions that multiply pairs of bfloat16
// into float32 sums (AVX512-BF16). gemm_gemv.h lists what a block format provides.
#pragma once

#include "backend/cpu/kernels/matmul/gemm_gemv.h"

namespace kbit::cpu {

struct Bf16Block {
  std::uint32_t pairs[kBlock / 2];
};

template <class V>
struct StoredPairs;

/// A block format in which `Pairs::pair` gives columns 2j and 2j + 1 as the halves of each lane.
template <class V, class Pairs>
struct Bf16Blocks : Pairs {
  using F = typename V::F;
  using I = typename V::I;
  using Input = Bf16Block;
  using Unpacked = Bf16Blocks<V, StoredPairs<V>>;
  using Pairs::Pairs;

  template <int T, class Tick>
  KBIT_INLINE void add(const std::byte* block, const Input* x, F (&sums)[T][2],
                       const Tick& tick) const {
    for (int j = 0; j < kBlock / 2; ++j) {
      if (j % 4 == 0) tick(j / 4);
      const I w[2] = {this->pair(block, j, 0), this->pair(block, j, 1)};
      KBIT_UNROLL
      for (int t = 0; t < T; ++t) {
        const I values = V::splat_word(&x[t].pairs[j]);
        sums[t][0] = V::dot_bf16(sums[t][0], w[0], values);
        sums[t][1] = V::dot_bf16(sums[t][1], w[1], values);
      }
    }
  }

  KBIT_INLINE void unpack(const std::byte* block, std::byte* out) const {
    for (int i = 0; i < kBlock; ++i)
      V::store_ints(out + i * sizeof(I), this->pair(block, i / 2, i % 2));
  }
};

/// Layout::bfloat16.
template <class V>
struct StoredPairs {
  static constexpr size_t kBytes = PairedColumns<V>::kBytes;
  static constexpr int kGemvTokens = V::kTileTokens;

  explicit StoredPairs(const PackedMatrix& /*matrix*/) {}

  KBIT_INLINE auto pair(const std::byte* block, int j, int v) const {
    return load_word<V>(block, j, v);
  }
};

/// Layout::exact_codes, rounded to bfloat16.
template <class V, int Parts>
struct CodePairs {
  static constexpr size_t kBytes = CodeColumns<V, Parts>::kBytes;
  static constexpr int kGemvTokens = 1;

  explicit CodePairs(const PackedMatrix& matrix) : columns(matrix) {}

  KBIT_INLINE auto pair(const std::byte* block, int j, int v) const {
    const auto low = V::shift_right(V::as_ints(columns.column(block, 2 * j, v)), 16);
    return V::add(V::bit_and(low, V::splat_int(0xFFFF)),
                  V::as_ints(columns.column(block, 2 * j + 1, v)));
  }

  CodeColumns<V, Parts> columns;
};

template <class V>
void matmul_bf16(const MatmulArgs& args) {
  if (args.matrix->layout == Layout::bfloat16) {
    return Matmul<V, Bf16Blocks<V, StoredPairs<V>>>(args).run();
  }
  with_count<2>(args.matrix->split_scales ? 2 : 1, [&]<int Parts>(Count<Parts>) {
    Matmul<V, Bf16Blocks<V, CodePairs<V, Parts>>>(args).run();
  });
}

}  // namespace kbit::cpu
