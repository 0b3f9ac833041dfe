#include "formats/gguf/types.h"

#include <algorithm>
#include <cstring>
#include <limits>
#include <string_view>
#include <utility>

#include "base/dtype.h"
#include "base/error.h"
#include "formats/gguf/block_layouts.h"
#include "formats/gguf/grids.h"

namespace kbit::gguf {
namespace {

/// Every quantizer takes one k-quant super-block, or eight blocks of 32.
using SuperBlockCodes = std::array<std::int8_t, kSuperBlock>;

/// Sets each of `bytes` to a function of its index.
template <class Byte, size_t Count, class Function>
void fill_bytes(std::array<Byte, Count>& bytes, const Function& byte_at) {
  std::array<Byte, Count> staged;
  for (int i = 0; i < static_cast<int>(Count); ++i) staged[i] = static_cast<Byte>(byte_at(i));
  bytes = staged;
}

/// Packs the low nibbles of `2 * Count` codes.
template <size_t Count>
void pack_nibbles(const std::int8_t* codes, Bytes<Count>& run) {
  fill_bytes(run, [&](int i) { return (codes[i] & 15) | (codes[Count + i] & 15) << 4; });
}

/// Gathers bit number `bit` of eight codes that lie `stride` apart.
int gather_bits(const std::int8_t* codes, int stride, int bit) {
  int bits = 0;
  for (int i = 0; i < 8; ++i) bits |= (codes[i * stride] >> bit & 1) << i;
  return bits;
}

template <class Block, int Lowest, int Highest>
void encode_legacy_blocks(float* values, const Calibration& calibration, std::byte* out) {
  constexpr int kLevels = Highest - Lowest + 1;
  const Groups<kBlock, Lowest, Highest> groups(values, calibration.importance);
  // A search gains almost nothing at 8 bits.
  Grid grid = kLevels > 32 ? groups.absmax_grid() : groups.search_grid();
  for (int lane = 0; lane < lanes::kCount; ++lane) {
    grid.step[lane] = through_float16(grid.step[lane]);
    grid.offset[lane] = through_float16(grid.offset[lane]);
  }
  SuperBlockCodes codes;
  groups.round_to(grid, calibration, codes.data(), values);
  if (kLevels <= 32) {
    for (std::int8_t& code : codes) code = static_cast<std::int8_t>(code - Lowest);
  }
  for (int lane = 0; lane < lanes::kCount; ++lane) {
    const std::int8_t* own = &codes[lane * kBlock];
    Block block{.d = to_float16(grid.step[lane])};
    if constexpr (Lowest == 0) block.m = to_float16(grid.offset[lane]);
    if constexpr (kLevels > 32) fill_bytes(block.codes, [&](int i) { return own[i]; });
    if constexpr (kLevels == 32)
      fill_bytes(block.top_bits, [&](int i) { return gather_bits(own + 8 * i, 1, 4); });
    if constexpr (kLevels <= 32) pack_nibbles(own, block.nibbles);
    std::memcpy(out + lane * sizeof(block), &block, sizeof(block));
  }
}

/// The steps or offsets of a super-block's groups are integer multiples of one float16 `unit`.
struct ScaleQuantizer {
  /// Returns the integer just below `wanted / unit`, or just above it.
  Floats near(Floats wanted, int above) const {
    const Floats ratio = unit != 0 ? wanted / unit : Floats{};
    const Floats moved = ratio + (above != 0 ? 0.5F : -0.5F);
    return lanes::round(
        lanes::min(lanes::max(moved, lanes::all(lowest_multiple)), lanes::all(highest_multiple)));
  }

  float unit;
  float lowest_multiple;
  float highest_multiple;
};

/// Returns the value of greatest magnitude among `values` and `peak`.
float peak_of(Floats values, float peak = 0) {
  for (int lane = 0; lane < lanes::kCount; ++lane) {
    if (std::fabs(values[lane]) > std::fabs(peak)) peak = values[lane];
  }
  return peak;
}

/// Q4_K and Q5_K: eight groups of 32, whose steps and offsets have 6 bits.
template <class Block, int Highest>
void encode_q4_k_or_q5_k(float* values, const Calibration& calibration, std::byte* out) {
  const Groups<32, 0, Highest> groups(values, calibration.importance);
  const Grid wanted = groups.search_grid();
  const ScaleQuantizer steps{through_float16(peak_of(wanted.step) / 63), 0, 63};
  const ScaleQuantizer offsets{through_float16(peak_of(wanted.offset) / 63), 0, 63};
  Floats step{};
  Floats offset{};
  Floats least_error = lanes::all(std::numeric_limits<float>::infinity());
  for (int corner = 0; corner < 4; ++corner) {
    const Floats s = steps.near(wanted.step, corner & 1);
    const Floats o = offsets.near(wanted.offset, corner & 2);
    const Floats error = groups.error({s * steps.unit, o * offsets.unit});
    step = error < least_error ? s : step;
    offset = error < least_error ? o : offset;
    least_error = lanes::min(error, least_error);
  }
  SuperBlockCodes codes;
  groups.round_to({step * steps.unit, offset * offsets.unit}, calibration, codes.data(), values);

  SixBitScales::Unpacked scales{};
  fill_bytes(scales.scales, [&](int i) { return step[i]; });
  fill_bytes(scales.mins, [&](int i) { return offset[i]; });
  Block block{to_float16(steps.unit), to_float16(-offsets.unit), SixBitScales::pack(scales)};
  if constexpr (Highest > 15)
    fill_bytes(block.top_bits, [&](int i) { return gather_bits(&codes[i], 32, 4); });
  for (int run = 0; run < 4; ++run) pack_nibbles(&codes[64 * run], block.nibbles[run]);
  std::memcpy(out, &block, sizeof(block));
}

/// Q6_K: sixteen groups of 16, whose steps have 8 bits and a sign.
void encode_q6_k(float* values, const Calibration& calibration, std::byte* out) {
  constexpr int kHalf = kSuperBlock / 2;
  using Half = Groups<16, -32, 31>;
  const std::array<Half, 2> halves{Half(values, calibration.importance),
                                   Half(values + kHalf, calibration.from(kHalf).importance)};
  std::array<Floats, 2> step{};
  for (int half = 0; half < 2; ++half) step[half] = halves[half].search_grid().step;
  const ScaleQuantizer steps{through_float16(peak_of(step[0], peak_of(step[1])) / -128), -128, 127};
  SuperBlockCodes codes;
  for (int half = 0; half < 2; ++half) {
    const Half& groups = halves[half];
    const Floats below = steps.near(step[half], 0);
    const Floats above = steps.near(step[half], 1);
    step[half] =
        groups.error({below * steps.unit}) < groups.error({above * steps.unit}) ? below : above;
    groups.round_to({step[half] * steps.unit}, calibration.from(half * kHalf), &codes[half * kHalf],
                    values + half * kHalf);
  }
  for (std::int8_t& code : codes) code = static_cast<std::int8_t>(code + 32);

  BlockQ6K block{.d = to_float16(steps.unit)};
  for (int half = 0; half < 2; ++half) {
    const std::int8_t* own = &codes[half * kHalf];
    pack_nibbles(own, block.nibbles[half]);
    fill_bytes(block.top_pairs[half], [&](int i) {
      const auto top = [&](int quarter) { return own[32 * quarter + i] >> 4; };
      return top(0) | top(1) << 2 | top(2) << 4 | top(3) << 6;
    });
  }
  fill_bytes(block.scales, [&](int i) { return step[i / 8][i % 8]; });
  std::memcpy(out, &block, sizeof(block));
}

using EncodeFunction = void (*)(float*, const Calibration&, std::byte*);

template <EncodeFunction Encode>
void encode_vectorized(float* values, const Calibration& calibration, std::byte* out) {
  lanes::run([&] { Encode(values, calibration, out); });
}

struct Format {
  Type type;
  std::string_view name;
  int block_size;
  int block_bytes;
  /// Only float types have an element type.
  std::optional<DType> dtype;
  /// Null for a quantized type that kbit only reads.
  EncodeFunction encode = nullptr;
};

template <class Block>
constexpr Format quantized(Type type, std::string_view name, EncodeFunction encode = nullptr) {
  return {type, name, Block::kWeights, sizeof(Block), std::nullopt, encode};
}

template <class Block, int Lowest, int Highest>
constexpr Format legacy(Type type, std::string_view name) {
  return quantized<Block>(type, name,
                          encode_vectorized<encode_legacy_blocks<Block, Lowest, Highest>>);
}

constexpr std::array kFormats{
    Format{Type::f32, "F32", 1, 4, DType::float32},
    Format{Type::f16, "F16", 1, 2, DType::float16},
    Format{Type::bf16, "BF16", 1, 2, DType::bfloat16},
    legacy<BlockQ40, -8, 7>(Type::q4_0, "Q4_0"),
    quantized<BlockQ41>(Type::q4_1, "Q4_1"),
    legacy<BlockQ50, -16, 15>(Type::q5_0, "Q5_0"),
    legacy<BlockQ51, 0, 31>(Type::q5_1, "Q5_1"),
    legacy<BlockQ80, -127, 127>(Type::q8_0, "Q8_0"),
    quantized<BlockQ2K>(Type::q2_k, "Q2_K"),
    quantized<BlockQ3K>(Type::q3_k, "Q3_K"),
    quantized<BlockQ4K>(Type::q4_k, "Q4_K", encode_vectorized<encode_q4_k_or_q5_k<BlockQ4K, 15>>),
    quantized<BlockQ5K>(Type::q5_k, "Q5_K", encode_vectorized<encode_q4_k_or_q5_k<BlockQ5K, 31>>),
    quantized<BlockQ6K>(Type::q6_k, "Q6_K", encode_vectorized<encode_q6_k>),
    quantized<BlockQ40>(Type::iq4_nl, "IQ4_NL"),
    quantized<BlockIq4Xs>(Type::iq4_xs, "IQ4_XS"),
    quantized<BlockMxfp4>(Type::mxfp4, "MXFP4"),
    quantized<BlockNvfp4>(Type::nvfp4, "NVFP4"),
};

/// The types that kbit refuses, by number.
constexpr auto kRefusedTypes = std::to_array<std::pair<std::uint32_t, std::string_view>>(
    {{9, "Q8_1"},      {15, "Q8_K"},     {16, "IQ2_XXS"}, {17, "IQ2_XS"}, {18, "IQ3_XXS"},
     {19, "IQ1_S"},    {21, "IQ3_S"},    {22, "IQ2_S"},   {24, "I8"},     {25, "I16"},
     {26, "I32"},      {27, "I64"},      {28, "F64"},     {29, "IQ1_M"},  {31, "Q4_0_4_4"},
     {32, "Q4_0_4_8"}, {33, "Q4_0_8_8"}, {34, "TQ1_0"},   {35, "TQ2_0"},  {41, "Q1_0"}});

const Format& format_of(Type type) {
  const auto* found = std::ranges::find(kFormats, type, &Format::type);
  KBIT_CHECK(found != kFormats.end());
  return *found;
}

}  // namespace

bool is_known(Type type) {
  return std::ranges::count(kFormats, type, &Format::type) > 0;
}

std::string name_of(Type type) {
  if (is_known(type)) return std::string(format_of(type).name);
  for (const auto& [number, name] : kRefusedTypes) {
    if (Type{number} == type) return std::string(name);
  }
  return fmt::format("number {}", static_cast<std::uint32_t>(type));
}

std::optional<DType> float_type(Type type) {
  return format_of(type).dtype;
}

int block_size(Type type) {
  return format_of(type).block_size;
}

std::uint64_t bytes_of(Type type, std::int64_t values) {
  const Format& format = format_of(type);
  KBIT_CHECK(values % format.block_size == 0);
  return values / format.block_size * format.block_bytes;
}

float GroupGrid::nearest(float value) const {
  const float place = (value - offset) * (step != 0 ? 1 / step : 0);
  const float within = std::clamp<float>(place, lowest, highest);
  return step * lanes::round(lanes::all(within))[0] + offset;
}

Calibration Calibration::from(size_t first) const {
  const auto moved = [](auto* start, size_t by) { return start != nullptr ? start + by : nullptr; };
  return {moved(importance, first), moved(targets, first), moved(grids, first / kGroupGridValues)};
}

bool can_encode(Type type) {
  return float_type(type) || format_of(type).encode != nullptr;
}

void encode(Type type, std::span<float> values, std::byte* blocks, const Calibration& calibration) {
  const Format& format = format_of(type);
  if (format.dtype) return round_into(values, *format.dtype, blocks);
  KBIT_CHECK(format.encode != nullptr);

  size_t first = 0;
  for (; first + kSuperBlock <= values.size(); first += kSuperBlock)
    format.encode(&values[first], calibration.from(first), blocks + bytes_of(type, first));
  const size_t count = values.size() - first;
  if (count == 0) return;

  const Calibration rest = calibration.from(first);
  std::array<std::array<float, kSuperBlock>, 3> padded{};
  const auto pad = [&](const float* from, int place) {
    return from != nullptr ? std::copy_n(from, count, padded[place].data()) - count : nullptr;
  };
  std::array<GroupGrid, kSuperBlock / kGroupGridValues> grids{};
  std::array<std::byte, 2 * kSuperBlock> encoded{};
  format.encode(pad(&values[first], 0),
                {pad(rest.importance, 1), pad(rest.targets, 2), grids.data()}, encoded.data());
  std::copy_n(padded[0].begin(), count, &values[first]);
  if (rest.grids != nullptr) std::copy_n(grids.begin(), count / kGroupGridValues, rest.grids);
  std::copy_n(encoded.begin(), bytes_of(type, count), blocks + bytes_of(type, first));
}

}  // namespace kbit::gguf
