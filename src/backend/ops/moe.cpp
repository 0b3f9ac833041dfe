#include "backend/ops/moe.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>

#include "backend/ops/host_math.h"
#include "base/error.h"

namespace kbit {

Routing MoeOps::moe_route(const Tensor& logits, int top_k, bool renormalize) {
  const auto host_logits = on_host(logits);
  const auto experts = on_host<std::int32_t>(temporary(DType::int32, logits.rows(), top_k));
  const auto weights = on_host(temporary(DType::float32, logits.rows(), top_k));
  for (std::int64_t row = 0; row < logits.rows(); ++row) {
    const float* z = host_logits[row];
    const std::vector<double> p = host_math::softmax({z, z + logits.cols()});
    std::vector<int> order(logits.cols());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, std::greater(),
                             [&](int i) { return std::isnan(z[i]) ? HUGE_VALF : z[i]; });
    double total = 0;
    for (int i = 0; i < top_k; ++i) total += p[order[i]];
    for (int i = 0; i < top_k; ++i) {
      experts[row][i] = order[i];
      weights[row][i] = static_cast<float>(p[order[i]] / (renormalize ? total : 1));
    }
  }
  return {experts.commit(), weights.commit()};
}

Tensor MoeOps::moe_route_backward(const Tensor& logits, const Routing& routing, bool renormalize,
                                  const Tensor& dy) {
  const auto z = on_host(logits);
  const auto experts = on_host<std::int32_t>(routing.experts);
  const auto weights = on_host(routing.weights);
  const auto host_dy = on_host(dy);
  const auto dz = on_host(temporary(DType::float32, logits.rows(), logits.cols()));
  for_rows(logits.rows(), logits.cols() * 8, [&](std::int64_t row) {
    const float* w = weights[row];
    const float mean = std::inner_product(w, w + dy.cols(), host_dy[row], 0.0F);
    // Renormalized weights are a softmax over the top-k experts alone.
    for (std::int64_t i = 0; i < dz.cols(); ++i)
      dz[row][i] = renormalize ? 0 : -mean * w[0] * std::exp(z[row][i] - z[row][*experts[row]]);
    for (std::int64_t k = 0; k < dy.cols(); ++k)
      dz[row][experts[row][k]] = w[k] * (host_dy[row][k] - mean);
  });
  return dz.commit();
}

Tensor MoeOps::grouped_linear(const Tensor& x, const Tensor& choices,
                              std::span<const std::vector<Weights>> groups,
                              const LinearOptions& options) {
  KBIT_CHECK(!options.residual);
  const auto experts = on_host<std::int32_t>(choices);
  Tensor y = temporary(DType::float32, choices.rows() * choices.cols(),
                       linear_width(x, groups[0], options));
  for (std::int64_t row = 0; row < y.rows(); ++row) {
    const Tensor input = x.slice(row / (y.rows() / x.rows()), 1);
    copy(linear(input, groups[experts[0][row]], options), y.slice(row, 1), Into::replace);
  }
  return y;
}

Tensor MoeOps::moe_combine(const Tensor& y, const Tensor& weights, const Tensor& residual) {
  const auto host_y = on_host(y);
  const auto w = on_host(weights);
  const auto addend = on_host(residual);
  const auto out = on_host(temporary(DType::float32, w.rows(), y.cols()));
  for (std::int64_t row = 0; row < out.rows(); ++row) {
    for (std::int64_t i = 0; i < y.cols(); ++i) {
      double sum = addend ? addend[row][i] : 0;
      for (std::int64_t k = 0; k < w.cols(); ++k) sum += w[row][k] * host_y[row * w.cols() + k][i];
      out[row][i] = static_cast<float>(sum);
    }
  }
  return out.commit();
}

std::pair<Tensor, Tensor> MoeOps::moe_combine_backward(const Tensor& y, const Tensor& weights,
                                                       const Tensor& dy) {
  const auto host_y = on_host(y);
  const auto w = on_host(weights);
  const auto host_dy = on_host(dy);
  const auto d_rows = on_host(temporary(DType::float32, y.rows(), y.cols()));
  const auto d_weights = on_host(temporary(DType::float32, w.rows(), w.cols()));
  for_rows(y.rows(), y.cols(), [&](std::int64_t row) {
    const float* d = host_dy[row / w.cols()];
    const float weight = w[0][row];
    std::transform(d, d + y.cols(), d_rows[row], [&](float x) { return x * weight; });
    d_weights[0][row] = std::transform_reduce(d, d + y.cols(), host_y[row], 0.0F);
  });
  return {d_rows.commit(), d_weights.commit()};
}

}  // namespace kbit
