#include "quant/dither.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <utility>

namespace kbit::quant {
namespace {

constexpr double kEnoughGain = 0.9;

/// Whether no block of the smallest size has more than sixteen values.
bool has_only_four_bit_values(const SampleRun& run) {
  std::array<float, 32> block{};
  for (size_t first = 0; first + block.size() <= run.weights.size(); first += block.size()) {
    std::copy_n(&run.weights[first], block.size(), block.begin());
    std::ranges::sort(block);
    if (std::ranges::unique(block).begin() - block.begin() > 16) return false;
  }
  return true;
}

/// With one seed for all, round after round of training and merging would move the same weights.
std::uint64_t seed_of(std::span<const SampleRun> sample) {
  std::uint64_t seed = 0;
  for (const float weight : sample.front().weights)
    seed = mix_bits(seed + std::bit_cast<std::uint32_t>(weight));
  return seed;
}

/// Measures the gain of a quantizer Q: ⟨Q(w + p) − Q(w − p), p⟩ / 2‖p‖² for a small random probe p.
/// By Stein's lemma, that is also the fraction of a small update already in w that Q keeps.
class GainProbe {
 public:
  GainProbe(std::span<const SampleRun> sample, const RoundTrip& round_trip)
      : sample_(sample), round_trip_(round_trip) {
    for (const SampleRun& run : sample) {
      std::vector<float> rounded = run.weights;
      round_trip(run.first, rounded, {});
      double squares = 0;
      for (size_t i = 0; i < rounded.size(); ++i) {
        const double miss = rounded[i] - run.weights[i];
        squares += miss * miss;
      }
      // A larger probe would itself move weights off the grid.
      sizes_.push_back(static_cast<float>(std::sqrt(squares / std::ssize(rounded)) / 6));
    }
  }

  /// The estimate plus or minus two standard errors, so that chance seldom calls for dither. It is
  /// 1 if the round trip is exact.
  double upper_gain(const Dither& dither) const { return gain(dither, 2); }
  double lower_gain(const Dither& dither) const { return gain(dither, -2); }

  double gain(const Dither& dither, double standard_errors) const {
    double sum = 0;
    double squares = 0;
    double count = 0;
    for (size_t k = 0; k < sample_.size(); ++k) {
      const float size = sizes_[k];
      if (!(size > 0) || !std::isfinite(size)) continue;
      const SampleRun& run = sample_[k];
      const auto sign = [&](size_t i) {
        return mix_bits(~(run.first + i)) % 2 == 0 ? 1.0F : -1.0F;
      };
      std::vector<float> up = run.weights;
      std::vector<float> down = run.weights;
      for (size_t i = 0; i < up.size(); ++i) {
        up[i] += size * sign(i);
        down[i] -= size * sign(i);
      }
      round_trip_(run.first, up, dither);
      round_trip_(run.first, down, dither);
      for (size_t i = 0; i < up.size(); ++i) {
        const double response = (up[i] - down[i]) * sign(i) / (2.0 * size);
        sum += response;
        squares += response * response;
      }
      count += static_cast<double>(up.size());
    }
    return count > 0 ? (sum + standard_errors * std::sqrt(squares)) / count : 1;
  }

 private:
  std::span<const SampleRun> sample_;
  const RoundTrip& round_trip_;
  std::vector<float> sizes_;
};

/// The fraction of the update that quantizing base + gain · update adds to the quantized base, and
/// its standard error.
std::pair<double, double> kept_under(float gain, std::span<const SampleRun> base,
                                     std::span<const SampleRun> rounded_base,
                                     std::span<const SampleRun> merged,
                                     const RoundTrip& round_trip) {
  double along = 0;
  double variance = 0;
  double length = 0;
  for (size_t k = 0; k < base.size(); ++k) {
    const auto update = [&](size_t i) { return merged[k].weights[i] - base[k].weights[i]; };
    std::vector<float> values = base[k].weights;
    for (size_t i = 0; i < values.size(); ++i) values[i] += gain * update(i);
    round_trip(base[k].first, values, {});
    for (size_t i = 0; i < values.size(); ++i) {
      const double term = double{values[i] - rounded_base[k].weights[i]} * update(i);
      along += term;
      variance += term * term;
      length += double{update(i)} * update(i);
    }
  }
  return length > 0 ? std::pair(along / length, std::sqrt(variance) / length) : std::pair(1.0, 0.0);
}

}  // namespace

std::vector<float> Dither::offsets(std::int64_t first, size_t count) const {
  std::vector<float> values(amplitude != 0 ? count : 0);
  for (float& value : values) value = at(first++);
  return values;
}

Dither choose_dither(std::span<const SampleRun> sample, const RoundTrip& round_trip) {
  if (std::ranges::all_of(sample, has_only_four_bit_values)) return {};
  const std::uint64_t seed = seed_of(sample);
  const GainProbe probe(sample, round_trip);
  const double nearest = probe.upper_gain({});
  if (nearest >= kEnoughGain) return {};
  // Weights this close to the grid are out of reach of a partial dither.
  if (nearest < kEnoughGain / 2) return {1, seed};
  for (const float amplitude : {0.5F, 0.75F}) {
    if (probe.upper_gain({amplitude, seed}) >= 1) return {amplitude, seed};
  }
  return {1, seed};
}

Dither choose_unbiased_dither(std::span<const SampleRun> sample, const RoundTrip& round_trip) {
  const Dither least = choose_dither(sample, round_trip);
  if (least.amplitude == 1 || std::ranges::all_of(sample, has_only_four_bit_values)) return least;
  const GainProbe probe(sample, round_trip);
  // Losing part of the update is worse than needless dither, so that takes less evidence.
  const bool is_biased = probe.lower_gain(least) > 1.05 || probe.gain(least, 1) < 0.95;
  return is_biased ? Dither{1, seed_of(sample)} : least;
}

Dither dither_for_small_update(std::span<const SampleRun> base, std::span<const SampleRun> merged,
                               const RoundTrip& round_trip) {
  if (std::ranges::all_of(merged, has_only_four_bit_values)) return {};
  double update = 0;
  double error = 0;
  for (size_t k = 0; k < base.size(); ++k) {
    const std::vector<float>& exact = merged[k].weights;
    std::vector<float> rounded = exact;
    round_trip(merged[k].first, rounded, {});
    for (size_t i = 0; i < exact.size(); ++i) {
      update += std::pow(exact[i] - base[k].weights[i], 2);
      error += std::pow(exact[i] - rounded[i], 2);
    }
  }
  return 9 * update < error ? Dither{1, seed_of(merged)} : Dither();
}

float choose_update_gain(std::span<const SampleRun> base, std::span<const SampleRun> merged,
                         const RoundTrip& round_trip) {
  if (std::ranges::all_of(merged, has_only_four_bit_values)) return 1;
  std::vector<SampleRun> rounded(base.begin(), base.end());
  for (SampleRun& run : rounded) round_trip(run.first, run.weights, {});
  // What is kept rises with the gain, but unevenly, so the search keeps a bracket.
  float low = 0.25F;
  float high = 32;
  float gain = 1;
  float best_gain = 1;
  double least_miss = INFINITY;
  for (int trial = 0; trial < 6; ++trial) {
    const auto [kept, standard_error] = kept_under(gain, base, rounded, merged, round_trip);
    const double miss = std::fabs(kept - 1);
    if (miss < least_miss) {
      least_miss = miss;
      best_gain = gain;
    }
    if (!(miss > 0.05 + standard_error)) break;
    (kept < 1 ? low : high) = gain;
    gain /= static_cast<float>(std::max(kept, 0.5));
    if (gain <= low || gain >= high) gain = std::sqrt(low * high);
  }
  return best_gain;
}

void dither_floats(std::span<float> values, DType dtype, const Dither& dither, std::int64_t first) {
  if (dither.amplitude == 0 || dtype == DType::float32) return;
  // The bits of float32 that the type drops make up one of its steps, whatever the exponent.
  const std::int32_t step = 1 << (dtype == DType::bfloat16 ? 16 : 13);
  for (float& value : values) {
    const auto offset = static_cast<std::int32_t>(dither.at(first++) * static_cast<float>(step));
    if (std::isnormal(value))
      value = std::bit_cast<float>(std::bit_cast<std::int32_t>(value) + offset);
  }
}

}  // namespace kbit::quant
