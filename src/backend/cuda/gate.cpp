#include "backend/cuda/kernels/gate.h"

#include "backend/cuda/cuda_backend.h"

namespace kbit::cuda {
namespace {

void move_columns(Stream& stream, const Tensor& whole, const Tensor& gathered,
                  const Tensor& columns, bool scatters) {
  stream.launch(
      GatherColumns{whole.data<float>(), gathered.data<float>(), columns.data<std::int32_t>(),
                    narrow(whole.rows()), narrow(whole.cols()), narrow(gathered.cols()), scatters},
      threads_for(gathered.rows() * gathered.cols()));
}

}  // namespace

Tensor CudaBackend::gate(const Tensor& x, const Tensor& gates, Activation activation) {
  Tensor y = temporary(DType::float32, x.rows(), x.cols());
  const std::int64_t count = x.rows() * x.cols();
  stream_->launch(ApplyGate{x.data<float>(), gates.data<float>(), y.data<float>(), count,
                            narrow(x.cols() / gates.cols()), activation},
                  threads_for(count));
  return y;
}

std::pair<Tensor, Tensor> CudaBackend::gate_backward(const Tensor& x, const Tensor& gates,
                                                     Activation activation, const Tensor& dy) {
  const Tensor d_gates = temporary(DType::float32, gates.rows(), gates.cols());
  const std::int64_t count = gates.rows() * gates.cols();
  const int run = narrow(x.cols() / gates.cols());
  stream_->launch(GateGradient{x.data<float>(), gates.data<float>(), dy.data<float>(),
                               d_gates.data<float>(), count, run, activation},
                  run == 1 ? threads_for(count) : warps_for(count),
                  run == 1 ? kThreadForEachGate : 0);
  return {gate(dy, gates, activation), d_gates};
}

Tensor CudaBackend::gather_columns(const Tensor& x, const Tensor& columns) {
  Tensor y = temporary(DType::float32, x.rows(), columns.rows());
  move_columns(*stream_, x, y, columns, false);
  return y;
}

Tensor CudaBackend::gather_columns_backward(const Tensor& dy, const Tensor& columns,
                                            std::int64_t cols) {
  Tensor dx = temporary(DType::float32, dy.rows(), cols);
  clear(dx);
  move_columns(*stream_, dx, dy, columns, true);
  return dx;
}

}  // namespace kbit::cuda
