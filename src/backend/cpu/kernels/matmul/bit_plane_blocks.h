// The LM head's int8 weights in two bit planes, so that six bits of each can be read without the
// other two. pruned_argmax.cpp uses the coarse logits to bound the true ones.
//
//   weight = base + remainder,   remainder in [0, 3];   coarse weight = base + 2
//
// Of every four words of weights, the 6-bit plane stores the bases of three. Their remainders are
// chosen so that the lowest two bits of those bases are the three pieces of the fourth word's base.
// The 2-bit plane has one word with all four remainders.
#pragma once

#include "backend/cpu/kernels/matmul/integer_blocks.h"

namespace kbit::cpu {

/// Layout::bit_planes, or Layout::coarse_plane.
template <class V, bool Whole>
struct BitPlaneBlocks {
  using F = typename V::F;
  using I = typename V::I;
  using Input = QuantizedBlock;
  static constexpr size_t kRemainderBytes = size_t{2} * V::kLanes * kBlock / 4;
  static constexpr size_t kWordBytes = 3 * kRemainderBytes;
  static constexpr size_t kBytes = kWordBytes + 2 * V::kLanes * sizeof(Float16);
  static constexpr int kGemvTokens = 4;
  /// x86's int32 sums need a zero point in the weights, which the GEMM adds once as it unpacks.
  using Unpacked = ByteBlocks<V, V::kInt16Sums || V::kZeroPoint == 0, float, 1>;

  KBIT_INLINE static I two_bits(const I& word, int from) {
    return V::bit_and(V::shift_right(word, from), splat_byte<V>(3));
  }

  struct Words {
    const std::byte* block;
    const std::byte* remainders;

    KBIT_INLINE I operator()(int word, int v) const {
      const auto stored = [&](int i)
                              KBIT_LAMBDA { return load_word<V>(block, word / 4 * 3 + i, v); };
      const auto piece = [&](int i) KBIT_LAMBDA {
        return V::shift_left(two_bits(stored(i), 0), 6 - 2 * i);
      };
      const I base = word % 4 < 3 ? stored(word % 4) : V::add(V::add(piece(0), piece(1)), piece(2));
      if constexpr (!Whole) return V::add_bytes(base, splat_byte<V>(2));
      return V::add_bytes(base, two_bits(load_word<V>(remainders, word / 4, v), word % 4 * 2));
    }
    KBIT_INLINE I even(int j, int v) const { return (*this)(2 * j, v); }
    KBIT_INLINE I odd(int j, int v) const { return (*this)(2 * j + 1, v); }
  };

  explicit BitPlaneBlocks(const PackedMatrix& matrix)
      : first_block(matrix.data), remainders(matrix.side_data) {}

  static const Float16* scales(const std::byte* block) {
    return reinterpret_cast<const Float16*>(block + kWordBytes);
  }

  KBIT_INLINE Words words_of(const std::byte* block) const {
    return {block,
            remainders + static_cast<size_t>(block - first_block) / kBytes * kRemainderBytes};
  }

  template <int T, class Tick>
  KBIT_INLINE void add(const std::byte* block, const Input* x, F (&sums)[T][2],
                       const Tick& tick) const {
    const Words words = words_of(block);
    IntegerBlock<V, true, 1, T>::add(words, scales(block), x, sums, [&](int eighth) KBIT_LAMBDA {
      tick(eighth);
      if (Whole) __builtin_prefetch(words.remainders + kRemainderBytes * (8 + eighth) / 8);
    });
  }

  KBIT_INLINE void unpack(const std::byte* block, std::byte* out) const {
    const Words words = words_of(block);
    for (int v = 0; v < 2; ++v) {
      KBIT_UNROLL
      for (int word = 0; word < 16; ++word) {
        I weights = words(word, v);
        if constexpr (!Unpacked::kIsSigned) weights = V::bias_bytes(weights);
        V::store_ints(out + (2 * word + v) * sizeof(I), weights);
      }
      V::store(reinterpret_cast<float*>(out + Unpacked::kWordBytes) + v * V::kLanes,
               V::load(scales(block) + v * V::kLanes));
    }
  }

  KBIT_INLINE F column(const std::byte* block, int k, int v) const {
    return V::to_float(byte_of<V>(words_of(block)(k / 8 * 2 + k % 2, v), k % 8 / 2)) *
           V::load(scales(block) + v * V::kLanes);
  }

  const std::byte* first_block;
  const std::byte* remainders;
};

template <class V>
struct BitPlaneSplitter {
  using F = typename V::F;
  using I = typename V::I;
  using Planes = BitPlaneBlocks<V, true>;

  static void split(const std::byte* words, const PackedMatrix& planes, std::int64_t panel,
                    float* errors) {
    for (std::int64_t b = panel * planes.blocks; b < (panel + 1) * planes.blocks; ++b) {
      for (int v = 0; v < 2; ++v, errors += V::kLanes) {
        V::store(errors, split_words(words, v, planes.data + b * Planes::kBytes,
                                     planes.side_data + b * Planes::kRemainderBytes));
      }
      words += Planes::Unpacked::kWordBytes;
    }
  }

 private:
  /// Splits vector `v` of a block, and returns each row's sum of (remainder - 2)².
  static F split_words(const std::byte* bytes, int v, std::byte* block, std::byte* remainders) {
    static constexpr std::uint8_t kSquares[16] = {4, 1, 0, 1};
    static constexpr std::uint8_t kNegated[16] = {0, 255, 254, 253};
    const I squares = V::byte_table(kSquares);
    const I negated = V::byte_table(kNegated);
    I total = V::splat_int(0);
    for (int group = 0; group < 4; ++group) {
      const I fourth = load_word<V>(bytes, 4 * group + 3, v);
      I all = Planes::two_bits(fourth, 0);
      total = V::add(total, V::look_up_bytes(squares, all));
      for (int i = 2; i >= 0; --i) {
        const I weights = load_word<V>(bytes, 4 * group + i, v);
        const I less_piece = V::look_up_bytes(negated, Planes::two_bits(fourth, 6 - 2 * i));
        const I own = Planes::two_bits(V::add_bytes(weights, less_piece), 0);
        V::store_ints(block + (2 * (3 * group + i) + v) * sizeof(I),
                      V::add_bytes(weights, V::look_up_bytes(negated, own)));
        all = V::add(V::shift_left(all, 2), own);
        total = V::add(total, V::look_up_bytes(squares, own));
      }
      V::store_ints(remainders + (2 * group + v) * sizeof(I), all);
    }
    return V::to_float(V::add(V::add(byte_of<V>(total, 0), byte_of<V>(total, 1)),
                              V::add(byte_of<V>(total, 2), byte_of<V>(total, 3))));
  }
};

}  // namespace kbit::cpu
