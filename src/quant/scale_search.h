// A quantization method with less error than absmax, for the same format: NF4, FP4, W4A16 or FP8.
// Dequantizing only multiplies by a block's scale, so any scale will do, and a negative one mirrors
// NF4's asymmetric values. All CPUs give the same bits.
#pragma once

#include <cstdint>
#include <span>

#include "quant/code_book.h"

namespace kbit::quant {

/// What a weight's squared error costs.
struct Importance {
  std::span<const float> of_columns;
  /// A weight's cost grows with its size. The largest of a block costs `1 + of_size` times as much
  /// as a zero.
  float of_size = 0;
};

/// Gives each block of `rows` the scale with the least cost. A block that is not finite gets NaN.
void search_scales(std::span<const float> rows, const Importance& importance, Storage storage,
                   int block_size, float* scales);

/// Gives each block the scale that best fits its absmax codes, by least squares. For weights near a
/// quantization grid, that finds the grid's scale more closely than the largest weight does.
void fit_scales(std::span<const float> weights, Storage storage, int block_size, float* scales);

/// Rounds `weights`, which start on a block boundary, to the nearest 4-bit codes under those
/// scales. `dither` is empty, or has an offset for each weight: see quant/dither.h.
void choose_codes(std::span<const float> weights, const CodeBook& book, int block_size,
                  const float* scales, std::uint8_t* codes, std::span<const float> dither = {});

/// Quantizes and dequantizes again, for values that each have their own scale. `rounded` may be
/// `values`.
void round_to_codes(std::span<const float> values, Storage storage, const float* scales,
                    float* rounded, std::span<const float> dither = {});

}  // namespace kbit::quant
