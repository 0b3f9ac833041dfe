#include "backend/ops/linear.h"

#include "backend/ops/host_math.h"
#include "base/error.h"

namespace kbit {

Tensor LinearOps::activate(const Tensor& y, const LinearOptions& options) {
  const auto host_y = on_host(y);
  const auto out = on_host(temporary(DType::float32, y.rows(), y.cols() / (options.gated ? 2 : 1)));
  for (std::int64_t row = 0; row < y.rows(); ++row) {
    for (std::int64_t i = 0; i < out.cols(); ++i) {
      const double up = options.gated ? host_y[row][out.cols() + i] : 1;
      const double value = host_math::activated(options.activation, host_y[row][i]) * up;
      out[row][i] = static_cast<float>(host_math::softcapped(value, options.softcap));
    }
  }
  return out.commit();
}

Tensor LinearOps::activate_backward(const Tensor& y, const LinearOptions& options,
                                    const Tensor& dy) {
  const auto host_y = on_host(y);
  const auto host_dy = on_host(dy);
  const auto dx = on_host(temporary(DType::float32, y.rows(), y.cols()));
  for (std::int64_t row = 0; row < y.rows(); ++row) {
    for (std::int64_t i = 0; i < dy.cols(); ++i) {
      const double x = host_y[row][i];
      const double up = options.gated ? host_y[row][dy.cols() + i] : 1;
      const double gate = host_math::activated(options.activation, x);
      const double d = host_dy[row][i] * host_math::softcap_derivative(gate * up, options.softcap);
      dx[row][i] =
          static_cast<float>(d * up * host_math::activation_derivative(options.activation, x));
      if (options.gated) dx[row][dy.cols() + i] = static_cast<float>(d * gate);
    }
  }
  return dx.commit();
}

std::int64_t linear_width(const Tensor& x, std::span<const Weights> group,
                          const LinearOptions& options) {
  std::int64_t width = 0;
  for (const Weights& weights : group) {
    KBIT_CHECK(weights.matrix->cols() == x.cols());
    width += weights.matrix->rows();
  }
  if (options.gated) {
    KBIT_CHECK(group.size() == 2 && group[0].matrix->rows() == group[1].matrix->rows());
    width /= 2;
  }
  const Tensor& residual = options.residual;
  KBIT_CHECK(!residual || (residual.rows() == x.rows() && residual.cols() == width));
  return width;
}

}  // namespace kbit
