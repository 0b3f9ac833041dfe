// The types that a GGUF file's tensors can have.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

namespace kbit::gguf {

/// Numbered as in the file.
enum class Type : std::uint32_t {
  f32 = 0,
  f16 = 1,
  q4_0 = 2,
  q5_0 = 6,
  q5_1 = 7,
  q8_0 = 8,
  q4_k = 12,
  q5_k = 13,
  q6_k = 14,
  bf16 = 30,
};

/// The values that are encoded together. A row must hold a whole number of blocks.
int block_size(Type type);
std::uint64_t bytes_of(Type type, std::int64_t values);

/// The values that a run of kGroupGridValues weights can take: `step * code + offset`.
struct GroupGrid {
  float nearest(float value) const;

  float step;
  float offset;
  int lowest;
  int highest;
};
inline constexpr int kGroupGridValues = 16;

/// What calibration adds to a quantized type's encoder. Each may be null.
struct Calibration {
  /// From the value number `first` on.
  Calibration from(size_t first) const;

  /// For each value, what its squared error costs.
  const float* importance = nullptr;
  /// For each value, what is rounded in its place, to the ladder that the values have chosen.
  const float* targets = nullptr;
  /// Receives those ladders.
  GroupGrid* grids = nullptr;
};

/// Encodes whole blocks of finite values, and replaces each value by what it decodes to.
void encode(Type type, std::span<float> values, std::byte* blocks,
            const Calibration& calibration = {});

}  // namespace kbit::gguf
