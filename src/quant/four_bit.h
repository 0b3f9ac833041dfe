// NF4 and FP4 matrices (QLoRA, Dettmers et al., 2023) in bitsandbytes' own layout, and the plain
// absmax quantizer and dequantizer that define it.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "quant/code_book.h"
#include "quant/quantized_source.h"
#include "quant/storage.h"

namespace kbit::quant {

/// The matrix is flattened row by row and cut into blocks, which may straddle rows. Weight i is
/// `values[code i] * scales[i / block_size]`. Code 2i is the high half of byte i.
struct FourBitMatrix {
  Storage storage = Storage::nf4;
  std::int64_t rows = 0;
  std::int64_t cols = 0;
  int block_size = 64;
  std::vector<std::uint8_t> codes;
  /// One for each block. A scale may be negative.
  std::vector<float> scales;

  /// Sets the shape and makes room for it, reusing the memory of an earlier one.
  void reshape(std::int64_t new_rows, std::int64_t new_cols);
};

/// The codes and scales of a FourBitMatrix, in memory that something else owns.
struct FourBitView {
  Storage storage;
  int block_size;
  const std::uint8_t* codes;
  const float* scales;
};

/// The block sizes that bitsandbytes has: the powers of two from 32 to 4096.
bool is_block_size(int size);

/// What an all-zero block is divided by.
inline constexpr float kMinScale = 1e-38F;

/// Quantizes `weights`, which start on a block boundary, as bitsandbytes does on a CPU. Only the
/// end of a matrix may be a short block. A block that holds a NaN gets that as its scale.
void quantize_blocks(std::span<const float> weights, const CodeBook& book, int block_size,
                     std::uint8_t* codes, float* scales);

/// Dequantizes `weights.size()` weights, from number `first` of the flattened matrix on.
void dequantize(const FourBitView& matrix, std::int64_t first, std::span<float> weights);
void dequantize(const FourBitMatrix& matrix, std::int64_t first, std::span<float> weights);

/// A FourBitMatrix, which must outlive it, in the form that back ends pack.
class FourBitSource final : public QuantizedSource {
 public:
  explicit FourBitSource(const FourBitMatrix& matrix)
      : QuantizedSource(scheme_of(matrix.storage, matrix.block_size, matrix.cols), matrix.rows,
                        matrix.cols),
        matrix_(matrix) {}

  void fill(Range rows, QuantizedRows& out, std::int64_t at) const override;

 private:
  const FourBitMatrix& matrix_;
};

}  // namespace kbit::quant
