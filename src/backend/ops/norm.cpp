#include "backend/ops/norm.h"

#include <cmath>
#include <numeric>

#include "backend/ops/host_math.h"

namespace kbit {
namespace {

/// Normalizes one row at a time on the host. A result may overwrite its input.
class HostNorm {
 public:
  HostNorm(Device& device, const Norm& norm)
      : weight_(device, norm.weight),
        bias_(device, norm.bias),
        epsilon_(norm.epsilon),
        count_(norm.weight.cols()),
        size_(static_cast<double>(count_)) {}

  void forward(const float* x, float* y) const {
    const double mean = mean_of(x);
    double squares = 0;
    for (std::int64_t i = 0; i < count_; ++i) squares += (x[i] - mean) * (x[i] - mean);
    const double rms = std::sqrt(squares / size_ + epsilon_);
    for (std::int64_t i = 0; i < count_; ++i)
      y[i] = static_cast<float>((x[i] - mean) / rms * weight_[0][i] + (bias_ ? bias_[0][i] : 0));
  }

  void backward(const float* x, const float* dy, float* dx) const {
    const float* weight = weight_[0];
    const double mean = mean_of(x);
    const double mean_gradient = bias_ ? host_math::dot(dy, weight, count_) / size_ : 0;
    double variance = epsilon_;
    double along = 0;
    for (std::int64_t i = 0; i < count_; ++i) {
      variance += (x[i] - mean) * (x[i] - mean) / size_;
      along += (x[i] - mean) * dy[i] * weight[i] / size_;
    }
    for (std::int64_t i = 0; i < count_; ++i) {
      const double gradient = dy[i] * weight[i] - mean_gradient - (x[i] - mean) * along / variance;
      dx[i] = static_cast<float>(gradient / std::sqrt(variance));
    }
  }

 private:
  /// RMSNorm subtracts no mean.
  double mean_of(const float* x) const {
    return bias_ ? std::accumulate(x, x + count_, 0.0) / size_ : 0;
  }

  HostView<float> weight_;
  HostView<float> bias_;
  float epsilon_;
  std::int64_t count_;
  double size_;
};

}  // namespace

Tensor NormOps::normalize(const Tensor& x, const Norm& norm) {
  const HostNorm host_norm(*this, norm);
  const auto host_x = on_host(x);
  const auto y = on_host(temporary(DType::float32, x.rows(), x.cols()));
  for (std::int64_t row = 0; row < x.rows(); ++row) host_norm.forward(host_x[row], y[row]);
  return y.commit();
}

Tensor NormOps::normalize_backward(const Tensor& x, const Norm& norm, const Tensor& dy) {
  const HostNorm host_norm(*this, norm);
  const auto host_x = on_host(x);
  const auto host_dy = on_host(dy);
  const auto dx = on_host(temporary(DType::float32, x.rows(), x.cols()));
  for (std::int64_t row = 0; row < x.rows(); ++row)
    host_norm.backward(host_x[row], host_dy[row], dx[row]);
  return dx.commit();
}

void NormOps::qk_norm(const Tensor& qkv, const AttentionShape& shape, const Norm& queries,
                      const Norm& keys) {
  const HostNorm query_norm(*this, queries);
  const HostNorm key_norm(*this, keys);
  const auto host_qkv = on_host(qkv);
  for (std::int64_t row = 0; row < qkv.rows(); ++row) {
    for (std::int64_t head = 0; head < shape.heads + shape.kv_heads; ++head) {
      float* x = host_qkv[row] + head * shape.head_dim;
      (head < shape.heads ? query_norm : key_norm).forward(x, x);
    }
  }
  host_qkv.commit();
}

void NormOps::qk_norm_backward(const Tensor& qkv, const AttentionShape& shape, const Norm& queries,
                               const Norm& keys, const Tensor& dy) {
  const HostNorm query_norm(*this, queries);
  const HostNorm key_norm(*this, keys);
  const auto host_qkv = on_host(qkv);
  const auto host_dy = on_host(dy);
  for (std::int64_t row = 0; row < qkv.rows(); ++row) {
    for (std::int64_t head = 0; head < shape.heads + shape.kv_heads; ++head) {
      float* d = host_dy[row] + head * shape.head_dim;
      (head < shape.heads ? query_norm : key_norm)
          .backward(host_qkv[row] + head * shape.head_dim, d, d);
    }
  }
  host_dy.commit();
}

}  // namespace kbit
