// A better encoder for the same 4-bit format. A decoder only multiplies by a block's scale, so any
// scale will do, and a negative one mirrors NF4's uneven values. All CPUs give the same bits.
#pragma once

#include <cstdint>
#include <span>

#include "quant/code_book.h"

namespace kbit::quant {

/// What a weight's squared error costs.
struct Importance {
  std::span<const float> of_columns;
  /// The largest weight of a block costs this many times more again, and the others in proportion.
  float of_size = 0;
};

/// Gives each block of `rows` the scale with the least cost. A block that is not finite gets NaN.
void search_scales(std::span<const float> rows, const Importance& importance, const CodeBook& book,
                   int block_size, float* scales);

/// Gives each block the scale that best fits the codes of the plain encoder, by least squares. For
/// weights near a 4-bit grid, that finds the grid's scale more closely than the largest weight
/// does.
void fit_scales(std::span<const float> weights, const CodeBook& book, int block_size,
                float* scales);

/// Rounds `weights`, which start on a block boundary, to the nearest codes under those scales.
/// `dither` is empty, or has an offset for each weight: see quant/dither.h.
void choose_codes(std::span<const float> weights, const CodeBook& book, int block_size,
                  const float* scales, std::uint8_t* codes, std::span<const float> dither = {});

/// What `choose_codes` makes of values that each have a scale of their own, decoded again.
void round_to_codes(std::span<const float> values, const CodeBook& book, const float* scales,
                    float* rounded, std::span<const float> dither = {});

}  // namespace kbit::quant
