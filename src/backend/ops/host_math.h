// The scalar maths of the host fallbacks and the reference back end, in double precision.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <numeric>
#include <vector>

#include "backend/activation.h"
#include "backend/tensor.h"

namespace kbit::host_math {

inline double dot(const float* a, const float* b, std::int64_t count) {
  double sum = 0;
  for (std::int64_t i = 0; i < count; ++i) sum += static_cast<double>(a[i]) * b[i];
  return sum;
}

inline std::vector<double> softmax(std::vector<double> x) {
  const double largest = std::ranges::max(x);
  for (double& value : x) value = std::exp(value - largest);
  const double sum = std::accumulate(x.begin(), x.end(), 0.0);
  for (double& value : x) value /= sum;
  return x;
}

inline double activated(Activation activation, double x) {
  if (activation == Activation::none) return x;
  if (activation == Activation::relu2) return x < 0 ? 0 : x * x;
  const double u = activation == Activation::gelu ? kGeluLinear * x + kGeluCubic * x * x * x : x;
  return (activation == Activation::sigmoid ? 1 : x) / (1 + std::exp(-u));
}

inline double activation_derivative(Activation activation, double x) {
  if (activation == Activation::none) return 1;
  if (activation == Activation::relu2) return x < 0 ? 0 : 2 * x;
  const bool is_gelu = activation == Activation::gelu;
  const double u = is_gelu ? kGeluLinear * x + kGeluCubic * x * x * x : x;
  const double sigmoid = 1 / (1 + std::exp(-u));
  if (activation == Activation::sigmoid) return sigmoid * (1 - sigmoid);
  return sigmoid +
         x * sigmoid * (1 - sigmoid) * (is_gelu ? kGeluLinear + 3 * kGeluCubic * x * x : 1);
}

inline double softcapped(double x, double softcap) {
  return softcap == 0 ? x : softcap * std::tanh(x / softcap);
}

inline double softcap_derivative(double x, double softcap) {
  return softcap == 0 ? 1 : 1 - std::pow(std::tanh(x / softcap), 2);
}

inline void store(float& target, double value, Into into) {
  target = static_cast<float>(into == Into::add ? target + value : value);
}

}  // namespace kbit::host_math
