// The reference's kernels for adapters and the backward pass.
#include "backend/reference/plain_math.h"
#include "backend/reference/reference_backend.h"

namespace kbit {
namespace {

double activation_slope(Activation activation, double x) {
  if (activation == Activation::none) return 1;
  const bool is_silu = activation == Activation::silu;
  const double u = is_silu ? x : kGeluLinear * x + kGeluCubic * x * x * x;
  const double sigmoid = 1 / (1 + std::exp(-u));
  return sigmoid +
         x * sigmoid * (1 - sigmoid) * (is_silu ? 1 : kGeluLinear + 3 * kGeluCubic * x * x);
}

double cap_slope(double x, double softcap) {
  return softcap == 0 ? 1 : 1 - std::pow(std::tanh(x / softcap), 2);
}

void put(float& target, double value, Into into) {
  target = static_cast<float>(into == Into::add ? target + value : value);
}

void normalize_row_backward(const float* x, const Norm& norm, const float* dy, float* dx) {
  const std::int64_t count = norm.weight.cols();
  const auto size = static_cast<double>(count);
  const float* weight = norm.weight.data<float>();
  const double mean = norm.bias ? std::accumulate(x, x + count, 0.0) / size : 0;
  const double mean_gradient = norm.bias ? plain::dot(dy, weight, count) / size : 0;
  double variance = norm.epsilon;
  double along = 0;
  for (std::int64_t i = 0; i < count; ++i) {
    variance += (x[i] - mean) * (x[i] - mean) / size;
    along += (x[i] - mean) * dy[i] * weight[i] / size;
  }
  for (std::int64_t i = 0; i < count; ++i) {
    const double gradient = dy[i] * weight[i] - mean_gradient - (x[i] - mean) * along / variance;
    dx[i] = static_cast<float>(gradient / std::sqrt(variance));
  }
}

}  // namespace

void ReferenceBackend::matmul(const View& a, const View& b, float factor, const View& c,
                              Into into) {
  for (std::int64_t m = 0; m < c.rows; ++m) {
    for (std::int64_t n = 0; n < c.cols; ++n) {
      double sum = 0;
      for (std::int64_t k = 0; k < a.cols; ++k)
        sum += static_cast<double>(*a.at(m, k)) * *b.at(k, n);
      put(*c.at(m, n), factor * sum, into);
    }
  }
}

Tensor ReferenceBackend::activate(const Tensor& y, const LinearOptions& options) {
  Tensor out = temporary(DType::float32, y.rows(), y.cols() / (options.gated ? 2 : 1));
  for (std::int64_t row = 0; row < y.rows(); ++row) {
    for (std::int64_t i = 0; i < out.cols(); ++i) {
      const double up = options.gated ? y.data<float>(row)[out.cols() + i] : 1;
      const double value = plain::activated(options.activation, y.data<float>(row)[i]) * up;
      out.data<float>(row)[i] = static_cast<float>(plain::capped(value, options.softcap));
    }
  }
  return out;
}

Tensor ReferenceBackend::activate_backward(const Tensor& y, const LinearOptions& options,
                                           const Tensor& dy) {
  Tensor dx = temporary(DType::float32, y.rows(), y.cols());
  for (std::int64_t row = 0; row < y.rows(); ++row) {
    for (std::int64_t i = 0; i < dy.cols(); ++i) {
      const double x = y.data<float>(row)[i];
      const double up = options.gated ? y.data<float>(row)[dy.cols() + i] : 1;
      const double gate = plain::activated(options.activation, x);
      const double d = dy.data<float>(row)[i] * cap_slope(gate * up, options.softcap);
      dx.data<float>(row)[i] = static_cast<float>(d * up * activation_slope(options.activation, x));
      if (options.gated) dx.data<float>(row)[dy.cols() + i] = static_cast<float>(d * gate);
    }
  }
  return dx;
}

Tensor ReferenceBackend::squared_row_norms(const Matrix& matrix) {
  std::vector<float> squares;
  for (std::int64_t n = 0; n < matrix.rows(); ++n) {
    const float* row = &static_cast<const plain::PlainMatrix&>(matrix).values[n * matrix.cols()];
    squares.push_back(static_cast<float>(plain::dot(row, row, matrix.cols())));
  }
  return upload(squares);
}

Tensor ReferenceBackend::compress(const Tensor& x, DType dtype) {
  Tensor y = temporary(dtype, x.rows(), x.cols());
  convert(x.data<std::byte>(), x.dtype(), y.data<std::byte>(), dtype, x.rows() * x.cols());
  return y;
}

Tensor ReferenceBackend::expand(const Tensor& compressed) {
  return compress(compressed, DType::float32);
}

Tensor ReferenceBackend::normalize_backward(const Tensor& x, const Norm& norm, const Tensor& dy) {
  Tensor dx = temporary(DType::float32, x.rows(), x.cols());
  for (std::int64_t row = 0; row < x.rows(); ++row) {
    normalize_row_backward(x.data<float>(row), norm, dy.data<float>(row), dx.data<float>(row));
  }
  return dx;
}

void ReferenceBackend::qk_norm_backward(const Tensor& qkv, const AttentionShape& shape,
                                        const Norm& queries, const Norm& keys, const Tensor& dy) {
  for (std::int64_t row = 0; row < qkv.rows(); ++row) {
    for (std::int64_t head = 0; head < shape.heads + shape.kv_heads; ++head) {
      float* d = dy.data<float>(row) + head * shape.head_dim;
      normalize_row_backward(qkv.data<float>(row) + head * shape.head_dim,
                             head < shape.heads ? queries : keys, d, d);
    }
  }
}

void ReferenceBackend::linear_backward(const Tensor& dy, std::span<const Weights> group,
                                       const Tensor& dx, Into into) {
  for (std::int64_t row = 0; row < dx.rows(); ++row) {
    std::vector<double> sums(dx.cols());
    const float* d = dy.data<float>(row);
    for (const auto& [matrix, bias, gain] : group) {
      const float* w = static_cast<const plain::PlainMatrix&>(*matrix).values.data();
      for (std::int64_t n = 0; n < matrix->rows(); ++n) {
        const double factor = *d++ * (gain ? gain.data<float>()[n] : 1);
        for (double& sum : sums) sum += factor * *w++;
      }
    }
    for (std::int64_t k = 0; k < dx.cols(); ++k) put(dx.data<float>(row)[k], sums[k], into);
  }
}

Tensor ReferenceBackend::attention_backward(const Tensor& qkv, const AttentionShape& shape,
                                            const BatchLayout& layout,
                                            const AttentionParams& params, const Tensor& dy) {
  if (qkv.dtype() != DType::float32)
    return attention_backward(expand(qkv), shape, layout, params, dy);
  const std::int64_t d = shape.head_dim;
  std::vector<double> sums(qkv.rows() * qkv.cols());
  const float* x = qkv.data<float>();
  for (std::int64_t row = 0; row < qkv.rows(); ++row) {
    const int position = *layout.positions.data<std::int32_t>(row);
    const int seen = params.window == 0 ? position + 1 : std::min(position + 1, params.window);
    for (std::int64_t head = 0; head < shape.heads; ++head) {
      // Places in `x` and `sums`, for the key that is `back` positions before the query.
      const std::int64_t query = row * qkv.cols() + head * d;
      const auto key = [&](int back) {
        return (row - back) * qkv.cols() + shape.query_width() +
               head / (shape.heads / shape.kv_heads) * d;
      };
      const auto value = [&](int back) { return key(back) + shape.kv_width(); };
      const auto product = [&](int back) {
        return params.scale * plain::dot(x + query, x + key(back), d);
      };
      const float* d_out = dy.data<float>(row) + head * d;
      const double slope = params.slopes ? params.slopes.data<float>()[head] : 0;

      std::vector<double> shares(seen);
      for (int j = 0; j < seen; ++j)
        shares[j] = plain::capped(product(j), params.softcap) - slope * j;
      shares = plain::softmax(shares);
      double mean = 0;
      for (int j = 0; j < seen; ++j) mean += shares[j] * plain::dot(d_out, x + value(j), d);
      for (int j = 0; j < seen; ++j) {
        const double d_product = shares[j] * (plain::dot(d_out, x + value(j), d) - mean) *
                                 cap_slope(product(j), params.softcap) * params.scale;
        for (std::int64_t i = 0; i < d; ++i) {
          sums[query + i] += d_product * x[key(j) + i];
          sums[key(j) + i] += d_product * x[query + i];
          sums[value(j) + i] += shares[j] * d_out[i];
        }
      }
    }
  }
  Tensor dx = temporary(DType::float32, qkv.rows(), qkv.cols());
  std::ranges::copy(sums, dx.data<float>());
  return dx;
}

}  // namespace kbit
