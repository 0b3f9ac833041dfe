#include "backend/ops/gate.h"

#include <algorithm>
#include <functional>
#include <span>

#include "backend/ops/host_math.h"

namespace kbit {

Tensor GateOps::gate(const Tensor& x, const Tensor& gates, Activation activation) {
  const auto in = on_host(x);
  const auto host_gates = on_host(gates);
  const auto y = on_host(temporary(DType::float32, x.rows(), x.cols()));
  const std::int64_t run = x.cols() / gates.cols();
  for (std::int64_t i = 0; i < x.rows() * x.cols(); ++i)
    y[0][i] =
        static_cast<float>(in[0][i] * host_math::activated(activation, host_gates[0][i / run]));
  return y.commit();
}

std::pair<Tensor, Tensor> GateOps::gate_backward(const Tensor& x, const Tensor& gates,
                                                 Activation activation, const Tensor& dy) {
  const auto in = on_host(x);
  const auto host_gates = on_host(gates);
  const auto host_dy = on_host(dy);
  const auto d_gates = on_host(temporary(DType::float32, gates.rows(), gates.cols()));
  const std::int64_t run = x.cols() / gates.cols();
  for (std::int64_t i = 0; i < gates.rows() * gates.cols(); ++i) {
    d_gates[0][i] =
        static_cast<float>(host_math::dot(in[0] + i * run, host_dy[0] + i * run, run) *
                           host_math::activation_derivative(activation, host_gates[0][i]));
  }
  return {gate(dy, gates, activation), d_gates.commit()};
}

Tensor GateOps::gather_columns(const Tensor& x, const Tensor& columns) {
  const auto in = on_host(x);
  const auto indices = on_host<std::int32_t>(columns);
  const auto y = on_host(temporary(DType::float32, x.rows(), columns.rows()));
  const auto gather = [&](std::int64_t row) {
    std::transform(indices[0], indices[y.cols()], y[row],
                   [from = in[row]](std::int32_t column) { return column < 0 ? 0 : from[column]; });
  };
  // A reference fits into a std::function without an allocation.
  for_rows(x.rows(), y.cols(), std::cref(gather));
  return y.commit();
}

Tensor GateOps::gather_columns_backward(const Tensor& dy, const Tensor& columns,
                                        std::int64_t cols) {
  const auto host_dy = on_host(dy);
  const auto indices = on_host<std::int32_t>(columns);
  const auto dx = on_host(temporary(DType::float32, dy.rows(), cols));
  for_rows(dy.rows(), cols, [&](std::int64_t row) {
    const float* from = host_dy[row];
    float* to = dx[row];
    std::fill_n(to, cols, 0.0F);
    for (const std::int32_t column : std::span(indices[0], dy.cols())) {
      if (column >= 0) to[column] = *from;
      ++from;
    }
  });
  return dx.commit();
}

}  // namespace kbit
