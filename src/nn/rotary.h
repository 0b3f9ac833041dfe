#pragma once

#include <variant>
#include <vector>

namespace kbit {

/// Slows every frequency by `factor`.
struct LinearScaling {
  float factor;
};

/// Slows by `factor` the frequencies that turn fewer than `low_turns` times in the original
/// context, keeps those that turn more than `high_turns` times, and blends those between.
struct Llama3Scaling {
  float factor;
  float low_turns;
  float high_turns;
  int original_context;
};

struct RotarySpec {
  /// How many values of each head rotate.
  int dims = 0;
  float theta = 10000;
  std::variant<std::monostate, LinearScaling, Llama3Scaling> scaling;
};

/// Radians per position for each pair of values, rounded as transformers rounds them.
std::vector<float> rotary_frequencies(const RotarySpec& spec);

}  // namespace kbit
