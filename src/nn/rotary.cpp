#include "nn/rotary.h"

#include <cmath>
#include <numbers>

namespace kbit {
namespace {

float scaled(float frequency, std::monostate /*none*/) {
  return frequency;
}

float scaled(float frequency, const LinearScaling& scaling) {
  return frequency / scaling.factor;
}

float scaled(float frequency, const Llama3Scaling& scaling) {
  const float wavelength = 2 * std::numbers::pi_v<float> / frequency;
  const float turns = static_cast<float>(scaling.original_context) / wavelength;
  if (turns > scaling.high_turns) return frequency;
  if (turns <= scaling.low_turns) return frequency / scaling.factor;
  const float kept = (turns - scaling.low_turns) / (scaling.high_turns - scaling.low_turns);
  return (1 - kept) * frequency / scaling.factor + kept * frequency;
}

}  // namespace

std::vector<float> rotary_frequencies(const RotarySpec& spec) {
  std::vector<float> frequencies;
  for (int i = 0; i < spec.dims; i += 2) {
    const float base =
        1 / std::pow(spec.theta, static_cast<float>(i) / static_cast<float>(spec.dims));
    frequencies.push_back(std::visit([&](auto& how) { return scaled(base, how); }, spec.scaling));
  }
  return frequencies;
}

}  // namespace kbit
