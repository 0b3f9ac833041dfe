// Stochastic rounding, for weights whose fine-tune round-to-nearest would undo.
//
// A merged weight is q + d, where q lies on the quantization grid and the update d is far smaller
// than a step, so it rounds back to q. Adding uniform noise of one step before rounding (dither)
// makes the expected result q + d. Only about |d| / step of the codes change, so little error is
// added. For weights that are not near the grid, round-to-nearest is already unbiased and dither
// would double the error variance, so the amplitude is chosen for each matrix by measurement.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "base/dtype.h"
#include "base/random.h"

namespace kbit::quant {

/// An offset for each weight of a matrix, in steps of the grid. It depends only on the weight's
/// place, so results are the same on any CPU and any number of threads.
struct Dither {
  /// Strictly between -1/2 and 1/2, so that a value on the grid never moves.
  float at(std::int64_t index) const {
    const auto bits = static_cast<std::int32_t>(mix_bits(seed + index) >> 32);
    return amplitude * 0.99998F * 0x1p-32F * static_cast<float>(bits);
  }
  /// The offsets of `count` weights, from number `first` on. Empty for round-to-nearest.
  std::vector<float> offsets(std::int64_t first, size_t count) const;

  /// 0 is round-to-nearest, and 1 is unbiased for any weights.
  float amplitude = 0;
  std::uint64_t seed = 0;
};

/// Consecutive weights of a flattened matrix.
struct SampleRun {
  std::int64_t first;
  std::vector<float> weights;
};

/// Quantizes weights, from number `first` on, and leaves their dequantized values in their place.
using RoundTrip = std::function<void(std::int64_t first, std::span<float>, const Dither&)>;

/// The least dither under which a small change to the weights survives the round trip. Weights that
/// are a dequantized 4-bit matrix and nothing more get none.
Dither choose_dither(std::span<const SampleRun> sample, const RoundTrip& round_trip);

/// The same, but full dither if the round trip would amplify the change. That happens where values
/// of another format's grid lie on thresholds of this one, as E2M1's do on int4's.
Dither choose_unbiased_dither(std::span<const SampleRun> sample, const RoundTrip& round_trip);

/// Full dither if the update is well below the error of rounding, and otherwise none. It is for
/// formats so fine that twice their error variance costs less than an update that gets through
/// unevenly.
Dither dither_for_small_update(std::span<const SampleRun> base, std::span<const SampleRun> merged,
                               const RoundTrip& round_trip);

/// The factor k for which quantizing base + k · update keeps all of the update. Where the base
/// takes only a few values in each block of another format, few of them lie near a threshold, and
/// a small update gets through only in part. Scaling it moves those that are nearest, which adds
/// next to no error, where dither would double the variance.
float choose_update_gain(std::span<const SampleRun> base, std::span<const SampleRun> merged,
                         const RoundTrip& round_trip);

/// Moves values so that rounding them to a 16-bit type applies the dither.
void dither_floats(std::span<float> values, DType dtype, const Dither& dither, std::int64_t first);

}  // namespace kbit::quant
