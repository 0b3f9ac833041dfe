// The block format of Layout::groups: codes of 2 to 8 bits, with a scale and an offset for each
// group of 16 or 32 columns. It serves every GGUF type, AWQ, asymmetric GPTQ, MXFP4 and NVFP4.
//
//   sums[t][n] += activation scale[t] · Σ over groups (scale[n] · Σₖ u[n][k] · q[t][k]
//                                                      + offset[n] · Σₖ q[t][k])
//
// u is a byte that is made from the code, and zero points go into the offsets. Only unpacking a
// block to such bytes depends on the scheme, so all schemes share the GEMM's microkernels. The GEMV
// unpacks the most common ones in registers, and the others through the L1 cache. gemm_gemv.h lists
// what a block format provides.
#pragma once

#include "backend/cpu/kernels/matmul/integer_blocks.h"

namespace kbit::cpu {

template <class V>
struct GroupGrid {
  typename V::F scale;
  typename V::F offset;
};

/// Adds the products of a block with Parts groups to `sums`. `words` is as for IntegerBlock, and
/// `grid_of(part, v)` gives a group's scale, and the factor of its entry in SummedBlock::sums.
template <class V, int Parts, bool Signed, int T, class Words, class GridOf, class Tick>
KBIT_INLINE void add_groups(const Words& words, GridOf&& grid_of, const SummedBlock* x,
                            typename V::F (&sums)[T][2], const Tick& tick) {
  using Block = IntegerBlock<V, Signed, Parts, T>;
  using F = typename V::F;
  // With int16 sums the activations' scales are integers, and are applied as the sums widen.
  constexpr bool kScalesLast = !V::kInt16Sums;
  F unscaled[T][2];
  KBIT_UNROLL
  for (int part = 0; part < Parts; ++part) {
    typename V::I dots[T][2];
    Block::each([&](int t, int v) KBIT_LAMBDA {
      dots[t][v] = Signed && !V::kInt16Sums ? Block::start_of(x[t], part) : V::splat_int(0);
    });
    Block::template add_eights<8 / Parts>(words, x, part * 8 / Parts, dots, tick);
    const GroupGrid<V> grids[2] = {grid_of(part, 0), grid_of(part, 1)};
    Block::each([&](int t, int v) KBIT_LAMBDA {
      if constexpr (V::kInt16Sums && !Signed)
        dots[t][v] = V::widen(dots[t][v], V::splat_word(&x[t].scale[part * 2 / Parts]));
      F& sum = kScalesLast ? unscaled[t][v] : sums[t][v];
      const F total = V::splat(x[t].sums[part * 4 / Parts]);
      sum =
          kScalesLast && part == 0 ? grids[v].offset * total : V::fma(grids[v].offset, total, sum);
      sum = V::fma(V::to_float(dots[t][v]), grids[v].scale, sum);
      if (kScalesLast && part == Parts - 1)
        sums[t][v] = V::fma(sum, V::as_float(V::splat_word(&x[t].scale[0])), sums[t][v]);
    });
  }
}

/// An unpacked block: its bytes as in ByteBlocks, and then a GroupGrid for each part and vector.
template <class V, int Parts, bool Signed>
struct GroupBytes {
  using Input = SummedBlock;
  static constexpr size_t kWordBytes = size_t{2} * V::kLanes * kBlock;
  static constexpr size_t kBytes = kWordBytes + size_t{4} * Parts * V::kLanes * sizeof(float);

  explicit GroupBytes(const PackedMatrix& /*matrix*/) {}

  template <int T, class Tick>
  KBIT_INLINE static void add(const std::byte* block, const Input* x, typename V::F (&sums)[T][2],
                              const Tick& tick) {
    const auto grid_of = [block](int part, int v) KBIT_LAMBDA {
      const float* own =
          reinterpret_cast<const float*>(block + kWordBytes) + (part * 2 + v) * 2 * V::kLanes;
      return GroupGrid<V>{V::load(own), V::load(own + V::kLanes)};
    };
    add_groups<V, Parts, Signed>(typename ByteBlocks<V, Signed, float, 1>::Words{block}, grid_of, x,
                                 sums, tick);
  }
};

/// Reads a matrix in Layout::groups. What differs between schemes is decided at run time, by
/// branches that go the same way for the whole matrix.
template <class V>
class GroupColumns {
 public:
  using F = typename V::F;
  using I = typename V::I;

  explicit GroupColumns(const PackedMatrix& matrix) : matrix_(matrix), groups_(matrix.groups) {}

  size_t bytes() const { return groups_.block_bytes; }

  /// Dequantizes Count columns from `first` on, which lie within one eighth of the block.
  template <int Count>
  KBIT_INLINE void columns(const std::byte* block, int first, int v, F (&weights)[Count]) const {
    I codes[Count];
    read_plane<false>(block, groups_.low_bits, first, v, codes);
    if (groups_.high_bits != 0)
      read_plane<true>(block + groups_.low_bits * kPlaneBytes, groups_.high_bits, first, v, codes);
    const auto grid = grid_of(block, steps_of(block), first * groups_.parts / kBlock, v);
    if (groups_.has_table) {
      KBIT_UNROLL
      for (int i = 0; i < Count; ++i)
        weights[i] = V::template look_up<16>(matrix_.values, codes[i]) * grid.scale;
      return;
    }
    const F offset = V::fma(grid.scale, V::splat(matrix_.values[0]), grid.offset);
    KBIT_UNROLL
    for (int i = 0; i < Count; ++i) weights[i] = V::fma(V::to_float(codes[i]), grid.scale, offset);
  }

  KBIT_INLINE F column(const std::byte* block, int k, int v) const {
    F weights[1];
    columns(block, k, v, weights);
    return weights[0];
  }

  /// Converts a block to GroupBytes.
  [[gnu::noinline]] void unpack(const std::byte* block, std::byte* out) const {
    const GroupColumns own = *this;
    groups_.parts == 2 ? own.unpack_grids<2>(block, out) : own.unpack_grids<4>(block, out);
    if (groups_.has_table) {
      const I table = V::byte_table(matrix_.table);
      return unpack_codes<4, 0>(
          block, out, [&](I codes) KBIT_LAMBDA { return V::look_up_bytes(table, codes); });
    }
    const auto as_is = [](I codes) KBIT_LAMBDA { return codes; };
    switch (groups_.low_bits + groups_.high_bits) {
      case 2:
        return unpack_codes<2, 0>(block, out, as_is);
      case 3:
        return unpack_codes<2, 1>(block, out, as_is);
      case 4:
        return unpack_codes<4, 0>(block, out, as_is);
      case 5:
        return unpack_codes<4, 1>(block, out, as_is);
      case 6:
        return unpack_codes<4, 2>(block, out, as_is);
      default:
        return unpack_codes<4, 4>(block, out, [](I codes) KBIT_LAMBDA {
          return V::add_bytes(codes, splat_byte<V>(128));
        });
    }
  }

 protected:
  using Grid = GroupGrid<V>;
  static constexpr int kLanes = V::kLanes;
  static constexpr int kRows = 2 * kLanes;
  /// The bytes of a block's plane, for each bit of its width.
  static constexpr size_t kPlaneBytes = kRows * kBlock / 8;

  /// The word of a plane that holds column `k`, and the column's lowest bit in its byte.
  KBIT_INLINE static int word_of(int width, int k) { return k >> 3 & (2 * width - 1); }
  KBIT_INLINE static int bit_of(int width, int k) {
    return (k >> 3 & -2 * width) + (~k & 1) * width;
  }

  template <bool IsHigh, int Count>
  KBIT_INLINE void read_plane(const std::byte* plane, int width, int first, int v,
                              I (&codes)[Count]) const {
    const I word = load_word<V>(plane, word_of(width, first), v);
    const I mask = V::splat_int((1 << width) - 1);
    KBIT_UNROLL
    for (int i = 0; i < Count; ++i) {
      const int k = first + i;
      const I bits = V::bit_and(V::shift_right(word, bit_of(width, k) + (k & 6) * 4), mask);
      if constexpr (IsHigh) {
        codes[i] = V::add(codes[i], V::shift_left(bits, groups_.low_bits));
      } else {
        codes[i] = bits;
      }
    }
  }

  /// The steps of the block's super-block, or null.
  KBIT_INLINE const Float16* steps_of(const std::byte* block) const {
    if (groups_.steps == nullptr) return nullptr;
    const std::uint64_t index = (block - matrix_.data) * groups_.block_reciprocal >> 40;
    return groups_.steps +
           (index / (kSuperBlock / kBlock) * kRows << (groups_.has_offsets ? 1 : 0));
  }

  KBIT_INLINE Grid grid_of(const std::byte* block, const Float16* steps, int part, int v) const {
    const std::byte* start = block + (groups_.low_bits + groups_.high_bits) * kPlaneBytes;
    const auto read = [&](int which) KBIT_LAMBDA {
      const int at = (which * groups_.parts + part) * kRows + v * kLanes;
      if (steps == nullptr) return V::load(reinterpret_cast<const Float16*>(start) + at);
      return V::load(reinterpret_cast<const std::int8_t*>(start) + at) *
             V::load(steps + which * kRows + v * kLanes);
    };
    return {read(0), groups_.has_offsets ? read(1) : V::splat(0)};
  }

  /// Gives `add_groups` its grids, which it asks for in order.
  template <int Parts>
  class ByteGrids {
   public:
    KBIT_INLINE ByteGrids(const GroupColumns& format, const std::byte* block)
        : format_(format), block_(block), steps_(format.steps_of(block)) {
      constexpr int kStepsAhead = 512;
      if (steps_ == nullptr) return;
      __builtin_prefetch(steps_ + kStepsAhead);
      __builtin_prefetch(steps_ + kStepsAhead + kRows);
    }

    KBIT_INLINE Grid operator()(int part, int v) {
      const GroupLayout& groups = format_.groups_;
      const Grid grid = format_.grid_of(block_, steps_, part, v);
      const F offset = V::fma(grid.scale, V::splat(groups.byte_base), grid.offset);
      // The sum of a half includes its second quarter, which therefore needs only the difference.
      const F factor = Parts == 4 && part % 2 == 1 ? offset - before_[v] : offset;
      before_[v] = offset;
      return {grid.scale * V::splat(groups.byte_step), factor};
    }

   private:
    const GroupColumns& format_;
    const std::byte* block_;
    const Float16* steps_;
    F before_[2];
  };

  template <int Parts>
  KBIT_INLINE void unpack_grids(const std::byte* block, std::byte* out) const {
    ByteGrids<Parts> grids(*this, block);
    auto* floats = reinterpret_cast<float*>(out + 8 * kPlaneBytes);
    KBIT_UNROLL
    for (int i = 0; i < 2 * Parts; ++i, floats += kRows) {
      const Grid grid = grids(i / 2, i % 2);
      V::store(floats, grid.scale);
      V::store(floats + kLanes, grid.offset);
    }
  }

  /// The bits that a plane has for the quad of columns `k`, `k + 2`, ..., moved up to bit To.
  template <int Width, int To>
  KBIT_INLINE static I plane_bits(const std::byte* plane, int k, int v) {
    const I word = load_word<V>(plane, word_of(Width, k), v);
    const int from = bit_of(Width, k);
    const I moved = from == To  ? word
                    : from > To ? V::shift_right(word, from - To)
                                : V::shift_left(word, To - from);
    return V::bit_and(moved, splat_byte<V>(((1 << Width) - 1) << To));
  }

  template <int Low, int High>
  KBIT_INLINE static I quad_codes(const std::byte* block, int quad, int v) {
    const int k = quad / 2 * 8 + quad % 2;
    const I low = plane_bits<Low, 0>(block, k, v);
    if constexpr (High != 0)
      return V::add(low, plane_bits<High, Low>(block + Low * kPlaneBytes, k, v));
    return low;
  }

  template <int Low, int High, class ToBytes>
  KBIT_INLINE static void unpack_codes(const std::byte* __restrict block, std::byte* __restrict out,
                                       const ToBytes& to_bytes) {
    for (int v = 0; v < 2; ++v) {
      KBIT_UNROLL
      for (int quad = 0; quad < 16; ++quad)
        V::store_ints(out + (2 * quad + v) * sizeof(I),
                      to_bytes(quad_codes<Low, High>(block, quad, v)));
    }
  }

  const PackedMatrix& matrix_;
  GroupLayout groups_;
};

/// Any scheme. It multiplies through an unpacked copy of each block.
template <class V, int Parts, bool Signed>
struct GroupBlocks : GroupColumns<V> {
  using Input = SummedBlock;
  using Unpacked = GroupBytes<V, Parts, Signed>;
  static constexpr int kGemvTokens = 1;
  static constexpr bool kUnpacksInRegisters = false;
  using GroupColumns<V>::GroupColumns;

  template <int T, class Tick>
  KBIT_INLINE void add(const std::byte* block, const Input* x, typename V::F (&sums)[T][2],
                       const Tick& tick) const {
    alignas(kLine) std::byte unpacked[Unpacked::kBytes];
    this->unpack(block, unpacked);
    Unpacked::add(unpacked, x, sums, tick);
  }
};

/// The schemes that most weights have: 4 bits in groups of 32, or 6 bits in groups of 16.
template <class V, int Bits>
struct CommonGroupBlocks : GroupColumns<V> {
  using Base = GroupColumns<V>;
  using Input = SummedBlock;
  static constexpr int kParts = Bits == 4 ? 2 : 4;
  using Unpacked = GroupBytes<V, kParts, false>;
  static constexpr int kGemvTokens = 1;

  struct Words {
    const std::byte* block;
    typename V::I table;
    KBIT_INLINE auto bytes(int quad, int v) const {
      const auto codes = Base::template quad_codes<4, Bits - 4>(block, quad, v);
      return Bits == 4 ? V::look_up_bytes(table, codes) : codes;
    }
    KBIT_INLINE auto even(int j, int v) const { return bytes(2 * j, v); }
    KBIT_INLINE auto odd(int j, int v) const { return bytes(2 * j + 1, v); }
  };

  explicit CommonGroupBlocks(const PackedMatrix& matrix)
      : Base(matrix), table(V::byte_table(matrix.table)) {}

  template <int T, class Tick>
  KBIT_INLINE void add(const std::byte* block, const Input* x, typename V::F (&sums)[T][2],
                       const Tick& tick) const {
    add_groups<V, kParts, false>(Words{block, table},
                                 typename Base::template ByteGrids<kParts>(*this, block), x, sums,
                                 tick);
  }

  typename V::I table;
};

}  // namespace kbit::cpu
