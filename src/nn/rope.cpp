#include "nn/rope.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numbers>

namespace kbit {
namespace {

/// Computes the frequency of one pair of values, under each kind of scaling.
struct Frequency {
  const RopeSpec& spec;
  int pair;

  float power() const {
    return std::pow(spec.theta, static_cast<float>(2 * pair) / static_cast<float>(spec.dims));
  }

  float operator()(std::monostate /*none*/) const { return 1 / power(); }

  float operator()(const LinearScaling& scaling) const { return 1 / power() / scaling.factor; }

  float operator()(const Llama3Scaling& scaling) const {
    const float frequency = 1 / power();
    const float wavelength = 2 * std::numbers::pi_v<float> / frequency;
    const float rotations = static_cast<float>(scaling.original_context) / wavelength;
    if (rotations > scaling.fast_rotations) return frequency;
    if (rotations <= scaling.slow_rotations) return frequency / scaling.factor;
    const float kept =
        (rotations - scaling.slow_rotations) / (scaling.fast_rotations - scaling.slow_rotations);
    return (1 - kept) * frequency / scaling.factor + kept * frequency;
  }

  float operator()(const YarnScaling& scaling) const {
    const auto pair_with_rotations = [&](double rotations) {
      return spec.dims * std::log(scaling.original_context / (2 * std::numbers::pi * rotations)) /
             (2 * std::log(static_cast<double>(spec.theta)));
    };
    double first = pair_with_rotations(scaling.fast_rotations);
    double last = pair_with_rotations(scaling.slow_rotations);
    first = std::max(scaling.truncated ? std::floor(first) : first, 0.0);
    last = std::min(scaling.truncated ? std::ceil(last) : last, spec.dims - 1.0);
    const auto interpolated = static_cast<float>(
        std::clamp((pair - first) / (last != first ? last - first : 0.001), 0.0, 1.0));
    return 1 / (scaling.factor * power()) * interpolated + 1 / power() * (1 - interpolated);
  }

  float operator()(const LongRopeScaling& scaling) const {
    return 1 / (scaling.short_factors[pair] * power());
  }

  float operator()(const ProportionalScaling& scaling) const {
    return pair < scaling.pairs ? 1 / power() / scaling.factor : 0;
  }
};

}  // namespace

std::vector<float> rope_frequencies(const RopeSpec& spec) {
  std::vector<float> frequencies;
  frequencies.reserve(spec.dims / 2);
  for (int pair = 0; pair < spec.dims / 2; ++pair) {
    frequencies.push_back(std::visit(Frequency{spec, pair}, spec.scaling));
  }
  if (const auto* scaling = std::get_if<LongRopeScaling>(&spec.scaling)) {
    for (int pair = 0; pair < spec.dims / 2; ++pair) {
      frequencies.push_back(1 / (scaling->long_factors[pair] * Frequency{spec, pair}.power()));
    }
  }
  return frequencies;
}

Rope make_rope(Backend& backend, const RopeSpec& spec) {
  const auto* scaling = std::get_if<LongRopeScaling>(&spec.scaling);
  return {.frequencies = backend.upload(rope_frequencies(spec), scaling != nullptr ? 2 : 1),
          .switch_length = scaling != nullptr ? scaling->original_context : 0,
          .magnitude = spec.magnitude,
          .query_growth = spec.query_growth,
          .query_period = spec.query_period};
}

std::vector<float> alibi_slopes(int heads) {
  // For a power of two, the slopes are a geometric series. Further heads take every other term of
  // the series for the next power of two.
  const auto whole = static_cast<int>(std::bit_floor(static_cast<unsigned>(heads)));
  std::vector<float> slopes;
  for (int head = 0; head < heads; ++head) {
    const double term = head < whole ? head + 1 : head - whole + 0.5;
    slopes.push_back(static_cast<float>(std::exp2(-8 * term / whole)));
  }
  return slopes;
}

}  // namespace kbit
