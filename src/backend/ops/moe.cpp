#include "backend/ops/moe.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>

#include "backend/ops/host_math.h"

namespace kbit {
namespace {

double logistic(double x) {
  return 1 / (1 + std::exp(-x));
}

/// The indices of `keys`, by descending key. NaN counts as the largest, so that it reaches the
/// result.
std::vector<int> descending_order(std::span<const double> keys) {
  std::vector<int> order(keys.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(),
                           [&](int i) { return std::isnan(keys[i]) ? HUGE_VAL : keys[i]; });
  return order;
}

void keep_top_groups(std::span<double> keys, const RouterParams& params) {
  const size_t size = keys.size() / params.groups;
  std::vector<double> sums;
  for (size_t first = 0; first < keys.size(); first += size) {
    const std::vector<int> best = descending_order(keys.subspan(first, size));
    sums.push_back(keys[first + best[0]] + keys[first + best[1]]);
  }
  const std::vector<int> order = descending_order(sums);
  for (const int group : std::span(order).subspan(params.top_groups))
    std::ranges::fill(keys.subspan(group * size, size), -HUGE_VAL);
}

}  // namespace

Routing MoeOps::moe_route(const Tensor& logits, const RouterParams& params,
                          const RouterTensors& tensors) {
  const auto z = on_host(logits);
  const auto bias = on_host(tensors.selection_bias);
  const auto scales = on_host(tensors.expert_scales);
  const auto experts = on_host<std::int32_t>(temporary(DType::int32, logits.rows(), params.top_k));
  const auto weights = on_host(temporary(DType::float32, logits.rows(), params.top_k));
  for (std::int64_t row = 0; row < logits.rows(); ++row) {
    std::vector<double> keys(z[row], z[row + 1]);
    std::vector<double> scores = host_math::softmax(keys);
    for (size_t i = 0; params.score == RouterScore::sigmoid && i < keys.size(); ++i) {
      scores[i] = logistic(keys[i]);
      keys[i] = scores[i] + (bias ? bias[0][i] : 0);
    }
    if (params.limits_groups()) keep_top_groups(keys, params);
    const std::vector<int> order = descending_order(keys);
    double total = kRouterEpsilon;
    for (int i = 0; i < params.top_k; ++i) total += scores[order[i]];
    for (int i = 0; i < params.top_k; ++i) {
      experts[row][i] = order[i];
      weights[row][i] = static_cast<float>(scores[order[i]] / (params.renormalize ? total : 1) *
                                           params.scale * (scales ? scales[0][order[i]] : 1));
    }
  }
  return {experts.commit(), weights.commit()};
}

// A weight is a constant times s / N, where s is exp(z) or sigmoid(z), and N is a sum of some s or
// else 1. With g = weight * dy, each logit gets (g - Σg * s / N) * d(log s) / dz. The first term is
// only for the chosen experts, and the second only for those in N.
Tensor MoeOps::moe_route_backward(const Tensor& logits, const RouterParams& params,
                                  const Routing& routing, const Tensor& dy) {
  const auto z = on_host(logits);
  const auto experts = on_host<std::int32_t>(routing.experts);
  const auto weights = on_host(routing.weights);
  const auto host_dy = on_host(dy);
  const auto dz = on_host(temporary(DType::float32, logits.rows(), logits.cols()));
  const bool is_sigmoid = params.score == RouterScore::sigmoid;
  for_rows(logits.rows(), logits.cols() * 8, [&](std::int64_t row) {
    const std::span<const std::int32_t> chosen(experts[row], params.top_k);
    const auto score = [&](std::int64_t i) {
      return is_sigmoid ? 1 / (1 + std::exp(-z[row][i])) : std::exp(z[row][i] - z[row][chosen[0]]);
    };
    const std::span<float> d(dz[row], logits.cols());
    std::ranges::fill(d, 0.0F);
    if (params.renormalize) {
      for (const std::int32_t i : chosen) d[i] = score(i);
    } else if (!is_sigmoid) {
      for (size_t i = 0; i < d.size(); ++i) d[i] = score(i);
    }
    const float factor = -std::inner_product(weights[row], weights[row + 1], host_dy[row], 0.0F) /
                         (std::accumulate(d.begin(), d.end(), 0.0F) + kRouterEpsilon);
    if (params.renormalize || !is_sigmoid) {
      for (float& value : d) value *= factor;
    }
    for (int k = 0; k < params.top_k; ++k) {
      d[chosen[k]] += weights[row][k] * host_dy[row][k];
      if (is_sigmoid) d[chosen[k]] *= 1 - score(chosen[k]);
    }
  });
  return dz.commit();
}

Tensor MoeOps::clamped_swiglu(const Tensor& y, const ClampedSwiglu& params) {
  const auto pairs = on_host(y);
  const auto out = on_host(temporary(DType::float32, y.rows(), y.cols() / 2));
  for (std::int64_t i = 0; i < out.rows() * out.cols(); ++i) {
    const double gate = std::min(pairs[0][2 * i], params.limit);
    const double up = std::clamp(pairs[0][2 * i + 1], -params.limit, params.limit);
    out[0][i] = static_cast<float>(gate * logistic(params.alpha * gate) * (up + 1));
  }
  return out.commit();
}

Tensor MoeOps::clamped_swiglu_backward(const Tensor& y, const ClampedSwiglu& params,
                                       const Tensor& dy) {
  const auto pairs = on_host(y);
  const auto host_dy = on_host(dy);
  const auto dx = on_host(temporary(DType::float32, y.rows(), y.cols()));
  for (std::int64_t i = 0; i < dy.rows() * dy.cols(); ++i) {
    const double gate = std::min(pairs[0][2 * i], params.limit);
    const double up = std::clamp(pairs[0][2 * i + 1], -params.limit, params.limit);
    const double sigmoid = logistic(params.alpha * gate);
    const double d_gate = sigmoid * (1 + params.alpha * gate * (1 - sigmoid)) * (up + 1);
    dx[0][2 * i] = gate == pairs[0][2 * i] ? static_cast<float>(host_dy[0][i] * d_gate) : 0;
    dx[0][2 * i + 1] =
        up == pairs[0][2 * i + 1] ? static_cast<float>(host_dy[0][i] * gate * sigmoid) : 0;
  }
  return dx.commit();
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
