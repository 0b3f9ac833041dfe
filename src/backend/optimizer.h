// One update of an optimizer, and the layout of its state. Kernels include this, so nothing in it
// is inline.
#pragma once

#include <cstdint>

namespace kbit {

/// With gradient g, each rule moves a parameter by -learning_rate times the expression given.
/// Moments are listed in the order in which they are stored.
enum class UpdateRule {
  /// (m / correction1) / (√v / correction2 + ε), with m and v the averages of g and g².
  adamw,
  /// As adamw, with alpha times a third, slow average of g added to the numerator.
  ademamix,
  /// The sign of m moved towards g by `first`. Then m itself moves by `second`.
  lion,
  /// g / (√v + ε), with v the `second` average of g². That makes Adagrad too.
  rmsprop,
  /// m, the `first` average of g.
  momentum,
  /// g.
  sgd,
};

/// average ← keep * average + take * value
struct MovingAverage {
  float keep = 0;
  float take = 1;
};

struct OptimizerStep {
  UpdateRule rule = UpdateRule::sgd;
  bool eight_bit = false;
  float learning_rate = 0;
  /// g is gradient_scale * gradient + l2 * parameter.
  float gradient_scale = 1;
  float l2 = 0;
  /// Multiplies the parameter before it moves.
  float decay_factor = 1;
  MovingAverage first;
  MovingAverage second;
  MovingAverage slow;
  float correction1 = 1;
  float correction2 = 1;
  float alpha = 0;
  float epsilon = 0;
};

// State is a tensor of bytes with a row for every kStateBlock parameters, and starts as zeros. A
// row holds one moment after the other, as floats or as MomentCodes.

inline constexpr int kStateBlock = 256;
inline constexpr int kMaxMoments = 3;

/// Value i is `map[codes[i]] * scale`, as in bitsandbytes.
struct MomentCodes {
  std::uint8_t codes[kStateBlock];
  float scale;
};

namespace quant {
class DynamicMap;
}

int moment_count(UpdateRule rule);
const quant::DynamicMap& moment_map(UpdateRule rule, int moment);
std::int64_t state_row_bytes(UpdateRule rule, bool eight_bit);

}  // namespace kbit
