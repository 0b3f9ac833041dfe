#pragma once

namespace kbit {

/// Both are x * sigmoid(u). For `silu`, u = x. For `gelu`, which is the tanh approximation,
/// u = kGeluLinear * x + kGeluCubic * x³.
enum class Activation { none, silu, gelu };

inline constexpr double kGeluLinear = 1.5957691216057308;  // sqrt(8 / π)
inline constexpr double kGeluCubic = 0.044715 * kGeluLinear;

}  // namespace kbit
