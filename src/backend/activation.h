#pragma once

namespace kbit {

/// `silu` and `gelu` are x * sigmoid(u). For `silu`, u = x. For `gelu`, which is the tanh
/// approximation, u = kGeluLinear * x + kGeluCubic * x³. `relu2` is max(x, 0)².
enum class Activation { none, silu, gelu, sigmoid, relu2 };

inline constexpr double kGeluLinear = 1.5957691216057308;  // sqrt(8 / π)
inline constexpr double kGeluCubic = 0.044715 * kGeluLinear;

}  // namespace kbit
