// Quantization schemes: what a matrix's codes and scales mean, whichever file they came from.
#pragma once

#include <array>
#include <cstdint>

#include "base/arithmetic.h"

namespace kbit {

/// What the codes of a quantized matrix stand for.
enum class Codes {
  /// The matrix is not quantized.
  none,
  /// Uniform integers. The value of a code is the code itself if the scheme has offsets, and
  /// otherwise the code less 2^(bits - 1).
  integer,
  /// The 4-bit tables of bitsandbytes, and the one of GGUF's IQ4_NL and IQ4_XS.
  nf4,
  fp4,
  iq4,
  /// OCP's 4-bit and 8-bit floats, as in MXFP4, NVFP4 and FP8.
  e2m1,
  e4m3,
  /// LLM.int8, which has arithmetic of its own and is read from a quant::Int8Matrix.
  llm_int8,
};

/// The columns in a super-block: see QuantScheme::has_super_blocks.
inline constexpr int kSuperBlock = 256;

/// weight = scale · value(code) + offset, with a scale and an offset for each group of a row.
struct QuantScheme {
  Codes codes = Codes::none;
  /// From 2 to 8.
  int bits = 0;
  /// The consecutive columns that share a scale. A row's last group may be shorter. One scale for a
  /// row, or for the whole matrix, is a group as wide as the row.
  int group_size = 0;
  bool has_offset = false;
  /// Whether the scales in each super-block are int8 multiples of one float16 step, and so are the
  /// offsets, as in GGUF's K types. A back end can then store them in a byte each. The width must
  /// be a multiple of kSuperBlock.
  bool has_super_blocks = false;
  /// Whether the columns have been reordered to make each group contiguous, as GPTQ's `desc_act`
  /// needs. See QuantizedSource::column_order.
  bool has_permutation = false;

  bool operator==(const QuantScheme&) const = default;

  std::int64_t groups(std::int64_t cols) const { return divide_up(cols, group_size); }
};

/// The value of each code. Entries from 2^bits on are unspecified.
const std::array<float, 256>& code_values(const QuantScheme& scheme);

}  // namespace kbit
