// The quantizers of W4A16 (int4 in groups) and FP8 (E4M3 with a scale for each row). Both are
// symmetric: a weight is its group's scale times the value of its code. All CPUs give the same
// bits.
#pragma once

#include <cstdint>
#include <span>

#include "quant/storage.h"

namespace kbit::quant {

/// W4A16's group sizes are multiples of this, and so are the widths that it can quantize.
inline constexpr int kMinGroupSize = 32;
/// W4A16's default group size, and the largest that vLLM's Marlin kernels have.
inline constexpr int kDefaultGroupSize = 128;

/// Gives each group the least scale that clips no weight. A group that is not finite gets NaN.
void absmax_scales(std::span<const float> weights, Storage storage, int group_size, float* scales);

/// Rounds scales to `dtype`, in which they are saved, but never to zero.
void round_scales(std::span<float> scales, DType dtype);

/// Rounds whole groups to the nearest codes under those scales, and writes a byte for each.
/// `dither` is empty, or has an offset for each weight: see quant/dither.h.
void choose_symmetric_codes(std::span<const float> weights, Storage storage, int group_size,
                            const float* scales, std::uint8_t* codes,
                            std::span<const float> dither = {});

}  // namespace kbit::quant
