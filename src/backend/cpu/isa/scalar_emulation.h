// The scalar emulation of the vector layer, in plain C++. It defines what each operation means, and
// the real layers match it to the bit, so the kernels of any instruction set can be tested on any
// CPU. The `KBIT_ISA` values that end in "-twin" select it.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>

#include "base/dtype.h"

namespace kbit::cpu {

template <int Lanes, bool Int16Sums, int TileTokens>
struct ScalarEmulation {
  static constexpr int kLanes = Lanes;
  /// Whether byte products are summed in pairs into int16 (`vpmaddubsw`), rather than in fours into
  /// int32 (`vpdpbusd`).
  static constexpr bool kInt16Sums = Int16Sums;
  /// The byte that stands for a weight of zero. With int16 sums it is small enough that a pair of
  /// products cannot saturate: 2 · 128 · 127 < 2¹⁵. Where `dot` takes signed weights it is 0.
  static constexpr int kZeroPoint = Int16Sums ? 64 : 128;
  static constexpr int kTileTokens = TileTokens;

  struct F {
    float lane[Lanes];

    friend F operator+(const F& a, const F& b) {
      return floats([&](int i) { return a.lane[i] + b.lane[i]; });
    }
    friend F operator-(const F& a, const F& b) {
      return floats([&](int i) { return a.lane[i] - b.lane[i]; });
    }
    friend F operator*(const F& a, const F& b) {
      return floats([&](int i) { return a.lane[i] * b.lane[i]; });
    }
    friend F operator/(const F& a, const F& b) {
      return floats([&](int i) { return a.lane[i] / b.lane[i]; });
    }
  };

  struct I {
    std::uint32_t lane[Lanes];
  };

  // ---- Floats. Addresses need no alignment. ----

  static F splat(float x) {
    return floats([&](int) { return x; });
  }
  static F load(const float* p) { return read<F>(p); }
  static F load(const Float16* p) {
    return floats([&](int i) { return kbit::to_float(read<Float16>(p + i)); });
  }
  static F load(const BFloat16* p) {
    return floats([&](int i) { return kbit::to_float(read<BFloat16>(p + i)); });
  }
  static F load(const std::int8_t* p) {
    return floats([&](int i) { return static_cast<float>(p[i]); });
  }
  static void store(float* p, const F& x) { std::memcpy(p, &x, sizeof(x)); }
  static void store(Float16* p, const F& x) {
    for (int i = 0; i < Lanes; ++i) p[i] = to_float16(x.lane[i]);
  }

  static F splat_four(const float* p) {
    return floats([&](int i) { return p[i % 4]; });
  }

  static F fma(const F& a, const F& b, const F& c) {
    return floats([&](int i) { return std::fma(a.lane[i], b.lane[i], c.lane[i]); });
  }
  /// `max` and `min` give `b` where either operand is NaN.
  static F max(const F& a, const F& b) { return if_greater(a, b, a, b); }
  static F min(const F& a, const F& b) { return if_greater(b, a, a, b); }
  static F abs(const F& x) {
    return floats([&](int i) { return std::fabs(x.lane[i]); });
  }
  static F sqrt(const F& x) {
    return floats([&](int i) { return std::sqrt(x.lane[i]); });
  }
  static F if_greater(const F& a, const F& b, const F& yes, const F& no) {
    return floats([&](int i) { return a.lane[i] > b.lane[i] ? yes.lane[i] : no.lane[i]; });
  }
  /// Bit i is set where lane i of `a` is greater than that of `b`.
  static unsigned greater_bits(const F& a, const F& b) {
    unsigned bits = 0;
    for (int i = 0; i < Lanes; ++i) bits |= a.lane[i] > b.lane[i] ? 1U << i : 0;
    return bits;
  }
  /// Lane i gets lane `i ^ Distance`, for a power of two.
  template <int Distance>
  static F swap(const F& x) {
    return floats([&](int i) { return x.lane[i ^ Distance]; });
  }
  static float first(const F& x) { return x.lane[0]; }
  /// `table[index % Size]`, for a Size of 4, 8 or 16.
  template <int Size>
  static F look_up(const float* table, const I& index) {
    return floats([&](int i) { return read<float>(table + index.lane[i] % Size); });
  }

  // ---- 32-bit integers. ----

  static I splat_int(std::int32_t x) {
    return ints([&](int) { return x; });
  }
  static I splat_word(const void* p) { return splat_int(read<std::int32_t>(p)); }
  static I load_ints(const void* p) { return read<I>(p); }
  static void store_ints(void* p, const I& x) { std::memcpy(p, &x, sizeof(x)); }

  static I add(const I& a, const I& b) {
    return ints([&](int i) { return a.lane[i] + b.lane[i]; });
  }
  /// Each byte wraps by itself.
  static I add_bytes(const I& a, const I& b) {
    constexpr std::uint32_t kTops = 0x80808080;
    return ints([&](int i) {
      return ((a.lane[i] & ~kTops) + (b.lane[i] & ~kTops)) ^ ((a.lane[i] ^ b.lane[i]) & kTops);
    });
  }
  static I bit_and(const I& a, const I& b) {
    return ints([&](int i) { return a.lane[i] & b.lane[i]; });
  }
  static I shift_left(const I& x, int bits) {
    return ints([&](int i) { return x.lane[i] << bits; });
  }
  /// An arithmetic shift.
  static I shift_right(const I& x, int bits) {
    return ints([&](int i) { return static_cast<std::int32_t>(x.lane[i]) >> bits; });
  }
  /// Twice `index`, plus one where a > b: a step of binary search.
  static I descend(const I& index, const F& a, const F& b) {
    return ints([&](int i) { return 2 * index.lane[i] + (a.lane[i] > b.lane[i] ? 1 : 0); });
  }
  /// Rounds to nearest, ties to even. A value out of range gives INT32_MIN.
  static I round(const F& x) {
    return ints([&](int i) {
      return std::fabs(x.lane[i]) < 0x1p31F ? static_cast<std::int32_t>(std::nearbyint(x.lane[i]))
                                            : INT32_MIN;
    });
  }
  static F to_float(const I& x) {
    return floats([&](int i) { return static_cast<float>(static_cast<std::int32_t>(x.lane[i])); });
  }
  static F as_float(const I& x) { return std::bit_cast<F>(x); }

  static I as_ints(const F& x) { return std::bit_cast<I>(x); }

  // ---- Narrower types. ----

  static F through_float16(const F& x) {
    return floats([&](int i) { return kbit::to_float(to_float16(x.lane[i])); });
  }
  /// With bfloat16 instructions: adds the products of each lane's high halves, then of its low
  /// ones.
  static F dot_bf16(const F& sums, const I& a, const I& b) {
    const I high = splat_int(-0x10000);
    const F first = fma(as_float(bit_and(a, high)), as_float(bit_and(b, high)), sums);
    return fma(as_float(shift_left(a, 16)), as_float(shift_left(b, 16)), first);
  }
  /// Stores the lowest byte of each lane.
  static void store_bytes(std::int8_t* p, const I& x) {
    for (int i = 0; i < Lanes; ++i) p[i] = static_cast<std::int8_t>(x.lane[i]);
  }

  /// Stores the lowest byte of each lane, in the order 0 2 4 6 1 3 5 7 within each eight.
  static void store_evens_first(std::int8_t* p, const I& x) {
    for (int i = 0; i < Lanes; ++i) {
      p[i / 8 * 8 + i % 2 * 4 + i % 8 / 2] = static_cast<std::int8_t>(x.lane[i]);
    }
  }
  /// Stores lanes within 0 to 15, two to a byte, the even one in the high nibble.
  static void store_nibbles(std::uint8_t* p, const I& x) {
    for (int i = 0; i < Lanes; i += 2) {
      p[i / 2] = static_cast<std::uint8_t>(x.lane[i] << 4 | x.lane[i + 1]);
    }
  }
  /// Sixteen bytes, for `look_up_bytes`.
  static I byte_table(const std::uint8_t* p) {
    return ints([&](int i) { return read<std::uint32_t>(p + i % 4 * 4); });
  }
  /// Replaces each byte, which is within 0 to 15, by that entry of the table.
  static I look_up_bytes(const I& table, const I& index) {
    return ints([&](int i) {
      std::uint32_t word = 0;
      for (int b = 0; b < 4; ++b) {
        const int entry = byte(index.lane[i], b);
        word |= static_cast<std::uint32_t>(byte(table.lane[entry / 4], entry % 4)) << 8 * b;
      }
      return word;
    });
  }

  /// Adds the products of unsigned bytes `u` with signed bytes `s` to `sums`. int16 sums are the
  /// halves of each lane: a pair of products saturates, and adding it wraps.
  static I dot(const I& sums, const I& u, const I& s) {
    return ints([&](int i) {
      const auto pair = [&](int b) {
        const int sum = byte(u.lane[i], b) * signed_byte(s.lane[i], b) +
                        byte(u.lane[i], b + 1) * signed_byte(s.lane[i], b + 1);
        const int saturated = sum > INT16_MAX ? INT16_MAX : (sum < INT16_MIN ? INT16_MIN : sum);
        return static_cast<std::uint32_t>(Int16Sums ? saturated : sum);
      };
      if (!Int16Sums) return sums.lane[i] + pair(0) + pair(2);
      return ((sums.lane[i] + pair(0)) & 0xFFFF) | ((sums.lane[i] >> 16) + pair(2)) << 16;
    });
  }
  /// With int16 sums: multiplies the signed halves of each lane, and adds the two products.
  static I widen(const I& sums, const I& factors) {
    return ints([&](int i) {
      const auto product = [&](int shift) {
        return static_cast<std::uint32_t>(static_cast<std::int16_t>(sums.lane[i] >> shift) *
                                          static_cast<std::int16_t>(factors.lane[i] >> shift));
      };
      return product(0) + product(16);
    });
  }
  /// With int16 sums: adds the products of signed bytes, each pair times its 16-bit factor, to
  /// 32-bit sums. No byte of `b` may be -128.
  static I signed_dot(const I& sums, const I& a, const I& b, const I& factors) {
    return ints([&](int i) {
      std::uint32_t sum = sums.lane[i];
      for (int k = 0; k < 4; ++k) {
        const auto factor = static_cast<std::int16_t>(factors.lane[i] >> k / 2 * 16);
        sum += signed_byte(a.lane[i], k) * signed_byte(b.lane[i], k) * factor;
      }
      return sum;
    });
  }
  /// Adds what `widen` gives to int32 sums. A real layer has it only if it beats two FMAs.
  static I dot_int16(const I& sums, const I& a, const I& b) { return add(sums, widen(a, b)); }
  /// With `dot_int16`: the lanes of `a` and then of `b`, which fit 16 bits, two in a word.
  static I pack_int16(const I& a, const I& b) {
    return ints([&](int i) {
      const std::uint32_t* pair = (i < Lanes / 2 ? a : b).lane + 2 * i % Lanes;
      return (pair[0] & 0xFFFF) | pair[1] << 16;
    });
  }
  /// With int32 sums: adds 128 to each signed byte, making it unsigned.
  static I bias_bytes(const I& x) {
    return ints([&](int i) { return x.lane[i] ^ 0x80808080U; });
  }

  // ---- What the operations above are made of. ----

  template <class Lane>
  static F floats(const Lane& lane) {
    F x;
    for (int i = 0; i < Lanes; ++i) x.lane[i] = lane(i);
    return x;
  }
  template <class Lane>
  static I ints(const Lane& lane) {
    I x;
    for (int i = 0; i < Lanes; ++i) x.lane[i] = static_cast<std::uint32_t>(lane(i));
    return x;
  }
  template <class T>
  static T read(const void* p) {
    T x;
    std::memcpy(&x, p, sizeof(x));
    return x;
  }
  static int byte(std::uint32_t word, int index) { return word >> 8 * index & 0xFF; }
  static int signed_byte(std::uint32_t word, int index) { return (byte(word, index) ^ 128) - 128; }
};

}  // namespace kbit::cpu
