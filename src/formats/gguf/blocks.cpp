#include "formats/gguf/blocks.h"

#include <algorithm>
#include <array>
#include <bit>
#include <concepts>
#include <cstring>
#include <span>
#include <utility>

#include "base/error.h"
#include "formats/file_checks.h"
#include "formats/gguf/block_layouts.h"

namespace kbit::gguf {
namespace {

using quant::QuantizedRow;

/// Sixteen codes. The lanes are wide because SSE2 cannot shift bytes.
using CodeVector = std::uint64_t __attribute__((vector_size(16)));
constexpr int kVectorCodes = sizeof(CodeVector);
constexpr std::uint64_t kEveryByte = 0x0101010101010101;

/// Returns field number `index`, of `Bits` bits, of each of 16 bytes.
template <int Bits>
CodeVector fields(const std::uint8_t* bytes, int index) {
  CodeVector packed;
  std::memcpy(&packed, bytes, sizeof(packed));
  return packed >> (Bits * index) & ((1 << Bits) - 1) * kEveryByte;
}

/// Returns the fields of codes `first` to `first + 15` from consecutive runs of `Run` bytes.
template <int Bits, size_t Run, size_t Runs>
CodeVector fields_at(const std::array<Bytes<Run>, Runs>& runs, size_t first) {
  constexpr size_t kRunCodes = Run * 8 / Bits;
  return fields<Bits>(&runs[first / kRunCodes][first % Run], first % kRunCodes / Run);
}

template <int Bits, size_t Run>
CodeVector fields_at(const Bytes<Run>& run, size_t first) {
  return fields<Bits>(&run[first % Run], first / Run);
}

/// Returns the 16 bits of two bytes, each as a code of 0 or 1.
CodeVector spread_bits(const std::uint8_t* bytes) {
  const CodeVector copies{bytes[0] * kEveryByte, bytes[1] * kEveryByte};
  return ((copies & 0x8040201008040201) + 0x7F * kEveryByte) >> 7 & kEveryByte;
}

/// Stores `codes_at(first)` for every 16 codes. The loop is unrolled, so that all shifts and
/// offsets are constants.
template <class Block, class CodesAt>
void store_codes(std::uint8_t* codes, const CodesAt& codes_at) {
#pragma GCC unroll 16
  for (size_t first = 0; first < Block::kWeights; first += kVectorCodes) {
    const CodeVector vector = codes_at(first);
    std::memcpy(codes + first, &vector, sizeof(vector));
  }
}

template <class Integer, size_t Count>
void store_multiples(float step, const std::array<Integer, Count>& multiples, float* out) {
  // The local array tells the compiler that the stores change no input.
  std::array<float, Count> products;
  for (size_t i = 0; i < Count; ++i) products[i] = step * static_cast<float>(multiples[i]);
  std::memcpy(out, products.data(), sizeof(products));
}

// Each `unpack` takes the part of a row that starts at its block.

/// Q4_0, Q4_1, Q5_0, Q5_1 and IQ4_NL.
template <class Block>
  requires(Block::kWeights == kBlock &&
           requires(Block block) {
             block.d;
             block.nibbles;
           })
void unpack(const Block& block, const QuantizedRow& out) {
  *out.scales = to_float(block.d);
  if constexpr (requires { block.m; }) *out.offsets = to_float(block.m);
  store_codes<Block>(out.codes, [&](size_t first) {
    CodeVector codes = fields_at<4>(block.nibbles, first);
    if constexpr (requires { block.top_bits; })
      codes |= spread_bits(&block.top_bits[first / 8]) << 4;
    return codes;
  });
}

void unpack(const BlockQ80& block, const QuantizedRow& out) {
  *out.scales = to_float(block.d);
  store_codes<BlockQ80>(
      out.codes, [&](size_t first) { return fields_at<8>(block.codes, first) ^ 128 * kEveryByte; });
}

void unpack(const BlockMxfp4& block, const QuantizedRow& out) {
  // The exponent 255, which means NaN, becomes infinity.
  *out.scales =
      block.exponent == 0 ? 0x1p-127F : std::bit_cast<float>(std::uint32_t{block.exponent} << 23);
  store_codes<BlockMxfp4>(out.codes,
                          [&](size_t first) { return fields_at<4>(block.nibbles, first); });
}

void unpack(const BlockNvfp4& block, const QuantizedRow& out) {
  static const std::array<float, 256>& e4m3 = code_values({.codes = Codes::e4m3, .bits = 8});
  for (size_t group = 0; group < 4; ++group) out.scales[group] = e4m3[block.scales[group] & 127];
  store_codes<BlockNvfp4>(out.codes, [&](size_t first) {
    const auto nibbles = std::bit_cast<std::uint64_t>(block.nibbles[first / kVectorCodes]);
    return CodeVector{nibbles, nibbles >> 4} & 15 * kEveryByte;
  });
}

void unpack(const BlockQ2K& block, const QuantizedRow& out) {
  const auto nibbles = [&](int index) {
    return std::bit_cast<Bytes<16>>(fields<4>(block.scales.data(), index));
  };
  store_multiples(*out.scale_steps = to_float(block.d), nibbles(0), out.scales);
  store_multiples(*out.offset_steps = -to_float(block.m), nibbles(1), out.offsets);
  store_codes<BlockQ2K>(out.codes, [&](size_t first) { return fields_at<2>(block.pairs, first); });
}

void unpack(const BlockQ3K& block, const QuantizedRow& out) {
  std::array<int, 16> scales;
#pragma GCC unroll 16
  for (int i = 0; i < 16; ++i) {
    scales[i] = (block.scale_nibbles[i % 8] >> (i / 8 * 4) & 15) +
                (block.scale_top_pairs[i % 4] >> (i / 4 * 2) & 3) * 16 - 32;
  }
  store_multiples(*out.scale_steps = to_float(block.d), scales, out.scales);
  store_codes<BlockQ3K>(out.codes, [&](size_t first) {
    return fields_at<2>(block.pairs, first) | fields_at<1>(block.top_bits, first) << 2;
  });
}

template <class Block>
  requires std::same_as<decltype(Block::scales), SixBitScales>
void unpack(const Block& block, const QuantizedRow& out) {
  const SixBitScales::Unpacked groups = block.scales.unpack();
  store_multiples(*out.scale_steps = to_float(block.d), groups.scales, out.scales);
  store_multiples(*out.offset_steps = -to_float(block.m), groups.mins, out.offsets);
  store_codes<Block>(out.codes, [&](size_t first) {
    CodeVector codes = fields_at<4>(block.nibbles, first);
    if constexpr (requires { block.top_bits; }) codes |= fields_at<1>(block.top_bits, first) << 4;
    return codes;
  });
}

void unpack(const BlockQ6K& block, const QuantizedRow& out) {
  store_multiples(*out.scale_steps = to_float(block.d), block.scales, out.scales);
  store_codes<BlockQ6K>(out.codes, [&](size_t first) {
    return fields_at<4>(block.nibbles, first) | fields_at<2>(block.top_pairs, first) << 4;
  });
}

void unpack(const BlockIq4Xs& block, const QuantizedRow& out) {
  std::array<int, 8> scales;
#pragma GCC unroll 8
  for (int i = 0; i < 8; ++i) {
    scales[i] = (block.scale_nibbles[i / 2] >> (i % 2 * 4) & 15) +
                (block.scale_top_pairs >> (2 * i) & 3) * 16 - 32;
  }
  store_multiples(*out.scale_steps = to_float(block.d), scales, out.scales);
  store_codes<BlockIq4Xs>(out.codes,
                          [&](size_t first) { return fields_at<4>(block.nibbles, first); });
}

template <class Block, QuantScheme Scheme>
void unpack_row(const std::byte* bytes, std::int64_t cols, QuantizedRow out) {
  constexpr int kGroups = Block::kWeights / Scheme.group_size;
  for (std::int64_t first = 0; first < cols; first += Block::kWeights, bytes += sizeof(Block)) {
    // The reader has checked that tensors are aligned.
    unpack(*reinterpret_cast<const Block*>(bytes), out);
    out.codes += Block::kWeights;
    out.scales += kGroups;
    if (Scheme.has_offset) out.offsets += kGroups;
    if (Scheme.has_super_blocks) ++out.scale_steps;
    if (Scheme.has_super_blocks && Scheme.has_offset) ++out.offset_steps;
  }
}

struct Unpacker {
  Type type;
  QuantScheme scheme;
  void (*unpack_row)(const std::byte*, std::int64_t, QuantizedRow);
};

template <class Block, Codes Kind, int Bits, int GroupSize>
constexpr Unpacker unpacker(Type type) {
  constexpr QuantScheme kScheme{
      .codes = Kind, .bits = Bits, .group_size = GroupSize, .has_offset = requires {&Block::m;
}
, .has_super_blocks = Block::kWeights == kSuperBlock
};  // namespace
return {type, kScheme, unpack_row<Block, kScheme>};
}  // namespace kbit::gguf

constexpr std::array kUnpackers{
    unpacker<BlockQ40, Codes::integer, 4, 32>(Type::q4_0),
    unpacker<BlockQ41, Codes::integer, 4, 32>(Type::q4_1),
    unpacker<BlockQ50, Codes::integer, 5, 32>(Type::q5_0),
    unpacker<BlockQ51, Codes::integer, 5, 32>(Type::q5_1),
    unpacker<BlockQ80, Codes::integer, 8, 32>(Type::q8_0),
    unpacker<BlockQ2K, Codes::integer, 2, 16>(Type::q2_k),
    unpacker<BlockQ3K, Codes::integer, 3, 16>(Type::q3_k),
    unpacker<BlockQ4K, Codes::integer, 4, 32>(Type::q4_k),
    unpacker<BlockQ5K, Codes::integer, 5, 32>(Type::q5_k),
    unpacker<BlockQ6K, Codes::integer, 6, 16>(Type::q6_k),
    unpacker<BlockQ40, Codes::iq4, 4, 32>(Type::iq4_nl),
    unpacker<BlockIq4Xs, Codes::iq4, 4, 32>(Type::iq4_xs),
    unpacker<BlockMxfp4, Codes::e2m1, 4, 32>(Type::mxfp4),
    unpacker<BlockNvfp4, Codes::e2m1, 4, 16>(Type::nvfp4),
};

const Unpacker& unpacker_of(Type type) {
  const auto* found = std::ranges::find(kUnpackers, type, &Unpacker::type);
  KBIT_CHECK(found != kUnpackers.end());
  return *found;
}

bool are_finite(const float* values, std::int64_t count) {
  // Adding 1 to an exponent of all ones carries into the sign bit.
  constexpr std::uint32_t kExponent = 0x7F800000;
  std::uint32_t carries = 0;
  for (std::int64_t i = 0; i < count; ++i)
    carries |= (std::bit_cast<std::uint32_t>(values[i]) & kExponent) + (1 << 23);
  return carries >> 31 == 0;
}

class BlockSource final : public quant::QuantizedSource {
 public:
  BlockSource(MappedTensor tensor, std::int64_t row_bytes)
      : QuantizedSource(scheme_of(tensor.type), std::ssize(tensor.bytes) / row_bytes,
                        tensor.shape.back()),
        tensor_(std::move(tensor)),
        row_bytes_(row_bytes),
        unpacker_(unpacker_of(tensor_.type)) {}

  void fill(Range range, quant::QuantizedRows& out, std::int64_t at) const override {
    // The scales of a super-block are multiples of its steps, so checking those is enough.
    const bool has_steps = scheme().has_super_blocks;
    const std::int64_t checked = has_steps ? cols() / kSuperBlock : scheme().groups(cols());
    for (std::int64_t i = 0; i < range.count; ++i) {
      const QuantizedRow row = out[at + i];
      unpacker_.unpack_row(&tensor_.bytes[(range.first + i) * row_bytes_], cols(), row);
      if (!are_finite(has_steps ? row.scale_steps : row.scales, checked) ||
          (scheme().has_offset &&
           !are_finite(has_steps ? row.offset_steps : row.offsets, checked))) {
        throw error("tensor '{}' in {} has a scale that is NaN or infinite", tensor_.name,
                    tensor_.path.string())
            .cure("{}", cure_for_damaged(tensor_.path.string()));
      }
    }
  }

  void page_in(Range range) const override { tensor_.file->populate(bytes_in(range)); }
  void page_out(Range range) const override { tensor_.file->release(bytes_in(range)); }

 private:
  std::span<const std::byte> bytes_in(Range range) const {
    return tensor_.bytes.subspan(range.first * row_bytes_, range.count * row_bytes_);
  }

  MappedTensor tensor_;
  std::int64_t row_bytes_;
  const Unpacker& unpacker_;
};

}  // namespace

QuantScheme scheme_of(Type type) {
  return unpacker_of(type).scheme;
}

std::shared_ptr<const quant::QuantizedSource> quantized_source(const MappedTensor& tensor) {
  return std::make_shared<BlockSource>(tensor, bytes_of(tensor.type, tensor.shape.back()));
}

}  // namespace kbit::gguf
