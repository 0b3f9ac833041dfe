#include "backend/cpu/cpu_backend.h"
#include "backend/ops/host_math.h"

namespace kbit::cpu {
namespace {

/// An element-wise gate is a GLU's epilogue, with `x` as the up projection.
Epilogue gate_epilogue(const Tensor& x, const Tensor& gates, Activation activation,
                       const Tensor& out, std::int64_t row) {
  return {.y = {gates.data<float>(row)},
          .up = {x.data<float>(row)},
          .activation = activation,
          .out = out.data<float>(row),
          .count = x.cols()};
}

}  // namespace

Tensor CpuBackend::gate(const Tensor& x, const Tensor& gates, Activation activation) {
  const auto zone = machine_.zone("activations");
  Tensor y = temporary(DType::float32, x.rows(), x.cols());
  const std::int64_t run = x.cols() / gates.cols();
  if (run == 1) {
    machine_.for_each(x.rows(), x.cols(), [&](std::int64_t row, int) {
      machine_.kernels.apply_epilogue(gate_epilogue(x, gates, activation, y, row));
    });
    return y;
  }
  machine_.for_each(gates.rows() * gates.cols(), run, [&](std::int64_t i, int) {
    const auto factor =
        static_cast<float>(host_math::activated(activation, gates.data<float>()[i]));
    machine_.kernels.scale_add(x.data<float>() + i * run, factor, nullptr, run,
                               y.data<float>() + i * run);
  });
  return y;
}

std::pair<Tensor, Tensor> CpuBackend::gate_backward(const Tensor& x, const Tensor& gates,
                                                    Activation activation, const Tensor& dy) {
  const std::int64_t run = x.cols() / gates.cols();
  const Tensor dx =
      run == 1 ? temporary(DType::float32, x.rows(), x.cols()) : gate(dy, gates, activation);
  const Tensor d_gates = temporary(DType::float32, gates.rows(), gates.cols());
  const auto zone = machine_.zone("activations");
  if (run == 1) {
    machine_.for_each(x.rows(), x.cols(), [&](std::int64_t row, int) {
      machine_.kernels.epilogue_backward(gate_epilogue(x, gates, activation, dy, row),
                                         d_gates.data<float>(row), dx.data<float>(row));
    });
    return {dx, d_gates};
  }
  machine_.for_each(gates.rows() * gates.cols(), run, [&](std::int64_t i, int) {
    d_gates.data<float>()[i] = static_cast<float>(
        machine_.kernels.dot(x.data<float>() + i * run, dy.data<float>() + i * run, run) *
        host_math::activation_derivative(activation, gates.data<float>()[i]));
  });
  return {dx, d_gates};
}

}  // namespace kbit::cpu
