// The blocks of GGUF's quantized types, with their fields in file order. Blocks run along a row.
//
// A run of n bytes of nibbles holds 2n codes: the first n in the low nibbles, and the rest in the
// high ones. Likewise, a run of n bytes of 2-bit or 1-bit fields holds 4n or 8n codes, from the
// lowest bits up.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>

#include "base/dtype.h"
#include "quant/scheme.h"

namespace kbit::gguf {

template <size_t Count>
using Bytes = std::array<std::uint8_t, Count>;

/// The weights in a block of the types that have no super-blocks.
inline constexpr int kBlock = 32;

/// w = d · (q − 8). IQ4_NL has the same fields, and w = d · table[q].
struct BlockQ40 {
  static constexpr int kWeights = kBlock;
  Float16 d;
  Bytes<16> nibbles;
};

/// w = d · q + m.
struct BlockQ41 {
  static constexpr int kWeights = kBlock;
  Float16 d;
  Float16 m;
  Bytes<16> nibbles;
};

/// w = d · (q − 16). Bit i % 8 of `top_bits[i / 8]` is the fifth bit of code i.
struct BlockQ50 {
  static constexpr int kWeights = kBlock;
  Float16 d;
  Bytes<4> top_bits;
  Bytes<16> nibbles;
};

/// w = d · q + m, with the codes of Q5_0.
struct BlockQ51 {
  static constexpr int kWeights = kBlock;
  Float16 d;
  Float16 m;
  Bytes<4> top_bits;
  Bytes<16> nibbles;
};

/// w = d · q, with q in two's complement.
struct BlockQ80 {
  static constexpr int kWeights = kBlock;
  Float16 d;
  Bytes<32> codes;
};

/// w = 2^(exponent − 127) · E2M1(q).
struct BlockMxfp4 {
  static constexpr int kWeights = kBlock;
  std::uint8_t exponent;
  Bytes<16> nibbles;
};

/// w = E4M3(scale) · E2M1(q), in four groups of 16. The scales have no sign.
struct BlockNvfp4 {
  static constexpr int kWeights = 64;
  Bytes<4> scales;
  std::array<Bytes<8>, 4> nibbles;
};

/// w = d · scale · q − m · min, in 16 groups of 16. A byte of `scales` has the scale in its low
/// nibble, and the min in its high one.
struct BlockQ2K {
  static constexpr int kWeights = kSuperBlock;
  Bytes<16> scales;
  std::array<Bytes<32>, 2> pairs;
  Float16 d;
  Float16 m;
};

/// w = d · (scale − 32) · (q − 4), in 16 groups of 16, with scales of 6 bits.
struct BlockQ3K {
  static constexpr int kWeights = kSuperBlock;
  Bytes<32> top_bits;
  std::array<Bytes<32>, 2> pairs;
  Bytes<8> scale_nibbles;
  Bytes<4> scale_top_pairs;
  Float16 d;
};

/// The 6-bit scales and mins of Q4_K and Q5_K. Those of groups 0 to 3 are the low bits of `scales`
/// and `mins`, whose top two bits complete the nibbles that `rest` has for groups 4 to 7.
struct SixBitScales {
  struct Unpacked {
    Bytes<8> scales;
    Bytes<8> mins;
  };

  static SixBitScales pack(const Unpacked& all) {
    SixBitScales packed{};
    for (int i = 0; i < 4; ++i) {
      packed.scales[i] = all.scales[i] | all.scales[4 + i] >> 4 << 6;
      packed.mins[i] = all.mins[i] | all.mins[4 + i] >> 4 << 6;
      packed.rest[i] = (all.scales[4 + i] & 15) | (all.mins[4 + i] & 15) << 4;
    }
    return packed;
  }

  Unpacked unpack() const {
    // Each word holds four groups' bytes.
    using Words = std::array<std::uint32_t, 3>;
    const auto [scale, min, nibbles] = std::bit_cast<Words>(*this);
    constexpr std::uint32_t kEach = 0x01010101;
    return std::bit_cast<Unpacked>(
        std::array{scale & 63 * kEach, (nibbles & 15 * kEach) | (scale >> 2 & 48 * kEach),
                   min & 63 * kEach, (nibbles >> 4 & 15 * kEach) | (min >> 2 & 48 * kEach)});
  }

  Bytes<4> scales;
  Bytes<4> mins;
  Bytes<4> rest;
};

/// w = d · scale · q − m · min, in 8 groups of 32.
struct BlockQ4K {
  static constexpr int kWeights = kSuperBlock;
  Float16 d;
  Float16 m;
  SixBitScales scales;
  std::array<Bytes<32>, 4> nibbles;
};

/// Q4_K with a fifth bit.
struct BlockQ5K {
  static constexpr int kWeights = kSuperBlock;
  Float16 d;
  Float16 m;
  SixBitScales scales;
  Bytes<32> top_bits;
  std::array<Bytes<32>, 4> nibbles;
};

/// w = d · scale · (q − 32), in 16 groups of 16.
struct BlockQ6K {
  static constexpr int kWeights = kSuperBlock;
  std::array<Bytes<64>, 2> nibbles;
  std::array<Bytes<32>, 2> top_pairs;
  std::array<std::int8_t, 16> scales;
  Float16 d;
};

/// w = d · (scale − 32) · table[q], in 8 groups of 32. Unlike the runs of codes, the fields of the
/// 6-bit scales are in order from the lowest bits up.
struct BlockIq4Xs {
  static constexpr int kWeights = kSuperBlock;
  Float16 d;
  std::uint16_t scale_top_pairs;
  Bytes<4> scale_nibbles;
  std::array<Bytes<16>, 8> nibbles;
};

}  // namespace kbit::gguf
