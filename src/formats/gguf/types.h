// GGUF's tensor types, and the quantizers for them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "base/dtype.h"

namespace kbit::gguf {

/// The values are ggml's type numbers.
enum class Type : std::uint32_t {
  f32 = 0,
  f16 = 1,
  q4_0 = 2,
  q4_1 = 3,
  q5_0 = 6,
  q5_1 = 7,
  q8_0 = 8,
  q2_k = 10,
  q3_k = 11,
  q4_k = 12,
  q5_k = 13,
  q6_k = 14,
  iq4_nl = 20,
  iq4_xs = 23,
  bf16 = 30,
  mxfp4 = 39,
  nvfp4 = 40,
};

/// Returns llama.cpp's name for the type, such as "Q4_K". It also names types that kbit lacks.
std::string name_of(Type type);
/// Whether `type`, which may be any number from a file, is one of the above.
bool is_known(Type type);
/// Returns the element type of F32, F16 or BF16, or nothing for a quantized type.
std::optional<DType> float_type(Type type);
/// Returns the number of values in a block. A row must hold a whole number of blocks.
int block_size(Type type);
std::uint64_t bytes_of(Type type, std::int64_t values);

/// The quantization grid of kGroupGridValues consecutive weights: `step * code + offset`.
struct GroupGrid {
  float nearest(float value) const;

  float step;
  float offset;
  int lowest;
  int highest;
};
inline constexpr int kGroupGridValues = 16;

/// The calibration inputs and outputs of a quantizer. Each pointer may be null.
struct Calibration {
  /// Returns the pointers advanced to value number `first`.
  Calibration from(size_t first) const;

  /// The weight of each value's squared error (the importance matrix).
  const float* importance = nullptr;
  /// The values to round in place of the originals, which still choose the grids. GPTQ uses this.
  const float* targets = nullptr;
  /// Receives the grids that were chosen.
  GroupGrid* grids = nullptr;
};

/// Whether `encode` takes the type.
bool can_encode(Type type);
/// Quantizes whole blocks of finite values, and replaces each value with its dequantized one.
void encode(Type type, std::span<float> values, std::byte* blocks,
            const Calibration& calibration = {});

}  // namespace kbit::gguf
