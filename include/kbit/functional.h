// bitsandbytes' formats on plain arrays, with the codes and scales that it makes on a CPU. The
// caller owns all memory, and sizes that do not fit together are an Error.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

namespace kbit::functional {

/// An array with elements of the type "float32", "bfloat16" or "float16".
template <class Byte>
struct Array {
  std::span<Byte> bytes;
  std::string_view dtype;
};
using Input = Array<const std::byte>;
using Output = Array<std::byte>;

/// Quantized blocks. Value i is code i's entry in the code book, times scale i / `block_size`.
template <class Code, class Scale>
struct Blocks {
  std::span<Code> codes;
  std::span<Scale> scales;
  /// A power of two from 32 to 4096.
  int block_size;
};
using ConstBlocks = Blocks<const std::uint8_t, const float>;
using NewBlocks = Blocks<std::uint8_t, float>;

/// Returns the code book of "nf4", "fp4", or the 8-bit "dynamic" format.
std::span<const float> code_book(std::string_view name);

/// `type` is "nf4" or "fp4". A byte holds two codes, the first in its high nibble.
void quantize_4bit(const Input& x, std::string_view type, const NewBlocks& result);
void dequantize_4bit(const ConstBlocks& blocks, std::string_view type, const Output& x);
/// y = x · Wᵀ in float32, for the matrix W of `cols` columns that `blocks` hold.
void matmul_4bit(const Input& x, const ConstBlocks& blocks, std::string_view type,
                 std::int64_t rows, std::int64_t cols, std::span<float> y);

/// `book` has 256 ascending values from -1 to 1.
void quantize_blockwise(const Input& x, std::span<const float> book, const NewBlocks& result);
void dequantize_blockwise(const ConstBlocks& blocks, std::span<const float> book, const Output& x);

/// Quantizes as LLM.int8 does, with a scale for each row. Values of `threshold` or more, unless
/// that is 0, get the code 0, and set their column's flag.
void quantize_int8(const Input& x, float threshold, std::span<std::int8_t> codes,
                   std::span<float> scales, std::span<std::uint8_t> outlier_columns);

}  // namespace kbit::functional
