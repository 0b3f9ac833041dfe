#include "backend/ops/attention.h"

#include <algorithm>
#include <vector>

#include "backend/ops/host_math.h"

namespace kbit {

Tensor AttentionOps::attention_backward(const Tensor& qkv, const AttentionShape& shape,
                                        const BatchLayout& layout, const AttentionParams& params,
                                        const Tensor& dy) {
  using host_math::dot;
  const auto host_qkv = on_host(qkv.dtype() == DType::float32 ? qkv : expand(qkv));
  const auto host_dy = on_host(dy);
  const auto positions = on_host<std::int32_t>(layout.positions);
  const auto slopes = on_host(params.slopes);
  const auto sinks = on_host(params.sinks);
  const std::int64_t d = shape.head_dim;
  std::vector<double> sums(qkv.rows() * qkv.cols());
  const float* x = host_qkv[0];
  for (std::int64_t row = 0; row < qkv.rows(); ++row) {
    const int position = *positions[row];
    const int seen = params.window == 0 ? position + 1 : std::min(position + 1, params.window);
    for (std::int64_t head = 0; head < shape.heads; ++head) {
      // These are offsets into `x` and `sums`. `back` counts positions before the query.
      const std::int64_t query = row * qkv.cols() + head * d;
      const auto key = [&](int back) {
        return (row - back) * qkv.cols() + shape.query_width() +
               head / (shape.heads / shape.kv_heads) * d;
      };
      const auto value = [&](int back) { return key(back) + shape.kv_width(); };
      const auto score = [&](int back) { return params.scale * dot(x + query, x + key(back), d); };
      const float* d_out = host_dy[row] + head * d;
      const double slope = slopes ? slopes[0][head] : 0;

      std::vector<double> p(seen);
      for (int j = 0; j < seen; ++j)
        p[j] = host_math::softcapped(score(j), params.softcap) - slope * j;
      if (sinks) p.push_back(sinks[0][head]);
      p = host_math::softmax(p);
      double mean = 0;
      for (int j = 0; j < seen; ++j) mean += p[j] * dot(d_out, x + value(j), d);
      for (int j = 0; j < seen; ++j) {
        const double d_dot = p[j] * (dot(d_out, x + value(j), d) - mean) *
                             host_math::softcap_derivative(score(j), params.softcap) * params.scale;
        for (std::int64_t i = 0; i < d; ++i) {
          sums[query + i] += d_dot * x[key(j) + i];
          sums[key(j) + i] += d_dot * x[query + i];
          sums[value(j) + i] += p[j] * d_out[i];
        }
      }
    }
  }
  const auto dx = on_host(temporary(DType::float32, qkv.rows(), qkv.cols()));
  std::ranges::copy(sums, dx[0]);
  return dx.commit();
}

}  // namespace kbit
