// What the files of the reference back end share.
#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "backend/backend.h"

namespace kbit::plain {

struct PlainMatrix final : Matrix {
  explicit PlainMatrix(const MatrixFormat& format) : Matrix(format), values(rows() * cols()) {}
  std::vector<float> values;
};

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
  const double u = activation == Activation::silu ? x : kGeluLinear * x + kGeluCubic * x * x * x;
  return x / (1 + std::exp(-u));
}

inline double capped(double x, double softcap) {
  return softcap == 0 ? x : softcap * std::tanh(x / softcap);
}

}  // namespace kbit::plain
