#include "formats/gguf/types.h"

#include <algorithm>
#include <cstring>
#include <limits>

#include "base/dtype.h"
#include "base/error.h"
#include "formats/gguf/grids.h"

namespace kbit::gguf {
namespace {

/// Every quantizer takes this many values: one k-quant super-block, or eight blocks of 32.
constexpr int kSuperBlock = 256;
constexpr int kBlock = 32;
using Codes = std::array<std::int8_t, kSuperBlock>;

class BlockBytes {
 public:
  explicit BlockBytes(std::byte* next) : next_(next) {}

  void half(float value) {
    const Float16 rounded = to_float16(value);
    std::memcpy(next_, &rounded, sizeof(rounded));
    next_ += sizeof(rounded);
  }

  /// Writes `count` bytes, each a function of its index.
  template <class Byte>
  void bytes(int count, const Byte& byte) {
    std::array<std::uint8_t, 64> staged;
    for (int i = 0; i < count; ++i) staged[i] = static_cast<std::uint8_t>(byte(i));
    std::memcpy(next_, staged.data(), count);
    next_ += count;
  }

  /// Packs the low nibbles of `2 * count` codes, with the second half in the high nibbles.
  void nibbles(const std::int8_t* codes, int count) {
    bytes(count, [&](int i) { return (codes[i] & 15) | (codes[count + i] & 15) << 4; });
  }

 private:
  std::byte* next_;
};

/// Gathers bit number `bit` of eight codes that lie `stride` apart.
int gather_bits(const std::int8_t* codes, int stride, int bit) {
  int bits = 0;
  for (int i = 0; i < 8; ++i) bits |= (codes[i * stride] >> bit & 1) << i;
  return bits;
}

template <int Lowest, int Highest>
void encode_legacy_blocks(float* values, const Calibration& calibration, BlockBytes out) {
  constexpr int kLevels = Highest - Lowest + 1;
  const Groups<kBlock, Lowest, Highest> groups(values, calibration.importance);
  // A search gains almost nothing at 8 bits.
  Grid grid = kLevels > 32 ? groups.absmax_grid() : groups.search_grid();
  for (int lane = 0; lane < lanes::kCount; ++lane) {
    grid.step[lane] = through_float16(grid.step[lane]);
    grid.offset[lane] = through_float16(grid.offset[lane]);
  }
  Codes codes;
  groups.round_to(grid, calibration, codes.data(), values);
  if (kLevels <= 32) {
    for (std::int8_t& code : codes) code = static_cast<std::int8_t>(code - Lowest);
  }
  for (int lane = 0; lane < lanes::kCount; ++lane) {
    const std::int8_t* own = &codes[lane * kBlock];
    out.half(grid.step[lane]);
    if (Lowest == 0) out.half(grid.offset[lane]);
    if (kLevels > 32) out.bytes(kBlock, [&](int i) { return own[i]; });
    if (kLevels == 32) out.bytes(4, [&](int i) { return gather_bits(own + 8 * i, 1, 4); });
    if (kLevels <= 32) out.nibbles(own, kBlock / 2);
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
template <int Highest>
void encode_q4_k_or_q5_k(float* values, const Calibration& calibration, BlockBytes out) {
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
  Codes codes;
  groups.round_to({step * steps.unit, offset * offsets.unit}, calibration, codes.data(), values);

  out.half(steps.unit);
  out.half(-offsets.unit);
  const auto at = [](const Floats& all, int lane) { return static_cast<int>(all[lane]); };
  // The top two bits of the last four groups' scales are stored above the first four groups'
  // scales.
  for (const Floats* all : {&step, &offset})
    out.bytes(4, [&](int i) { return at(*all, i) | at(*all, 4 + i) >> 4 << 6; });
  out.bytes(4, [&](int i) { return (at(step, 4 + i) & 15) | (at(offset, 4 + i) & 15) << 4; });
  if (Highest > 15) out.bytes(32, [&](int i) { return gather_bits(&codes[i], 32, 4); });
  for (int first = 0; first < kSuperBlock; first += 64) out.nibbles(&codes[first], 32);
}

/// Q6_K: sixteen groups of 16, whose steps have 8 bits and a sign.
void encode_q6_k(float* values, const Calibration& calibration, BlockBytes out) {
  constexpr int kHalf = kSuperBlock / 2;
  using Half = Groups<16, -32, 31>;
  const std::array<Half, 2> halves{Half(values, calibration.importance),
                                   Half(values + kHalf, calibration.from(kHalf).importance)};
  std::array<Floats, 2> step{};
  for (int half = 0; half < 2; ++half) step[half] = halves[half].search_grid().step;
  const ScaleQuantizer steps{through_float16(peak_of(step[0], peak_of(step[1])) / -128), -128, 127};
  Codes codes;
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

  for (const int first : {0, kHalf}) out.nibbles(&codes[first], kHalf / 2);
  for (const int first : {0, kHalf}) {
    out.bytes(32, [&](int i) {
      const auto top = [&](int quarter) { return codes[first + 32 * quarter + i] >> 4; };
      return top(0) | top(1) << 2 | top(2) << 4 | top(3) << 6;
    });
  }
  out.bytes(16, [&](int i) { return static_cast<int>(step[i / 8][i % 8]); });
  out.half(steps.unit);
}

template <void (*Encode)(float*, const Calibration&, BlockBytes)>
void encode_vectorized(float* values, const Calibration& calibration, std::byte* out) {
  lanes::run([&] { Encode(values, calibration, BlockBytes(out)); });
}

struct Format {
  Type type;
  int block_size;
  int block_bytes;
  /// A float type sets `dtype`, and a quantized type sets `encode`.
  DType dtype{};
  void (*encode)(float*, const Calibration&, std::byte*) = nullptr;
};

constexpr std::array kFormats{
    Format{Type::f32, 1, 4, DType::float32},
    Format{Type::f16, 1, 2, DType::float16},
    Format{Type::bf16, 1, 2, DType::bfloat16},
    Format{Type::q4_0, kBlock, 18, {}, encode_vectorized<encode_legacy_blocks<-8, 7>>},
    Format{Type::q5_0, kBlock, 22, {}, encode_vectorized<encode_legacy_blocks<-16, 15>>},
    Format{Type::q5_1, kBlock, 24, {}, encode_vectorized<encode_legacy_blocks<0, 31>>},
    Format{Type::q8_0, kBlock, 34, {}, encode_vectorized<encode_legacy_blocks<-127, 127>>},
    Format{Type::q4_k, kSuperBlock, 144, {}, encode_vectorized<encode_q4_k_or_q5_k<15>>},
    Format{Type::q5_k, kSuperBlock, 176, {}, encode_vectorized<encode_q4_k_or_q5_k<31>>},
    Format{Type::q6_k, kSuperBlock, 210, {}, encode_vectorized<encode_q6_k>},
};

const Format& format_of(Type type) {
  return *std::ranges::find(kFormats, type, &Format::type);
}

}  // namespace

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

void encode(Type type, std::span<float> values, std::byte* blocks, const Calibration& calibration) {
  const Format& format = format_of(type);
  if (format.encode == nullptr) return round_into(values, format.dtype, blocks);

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
