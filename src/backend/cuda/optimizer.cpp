#include <algorithm>
#include <numeric>

#include "backend/cuda/cuda_backend.h"
#include "quant/dynamic_map.h"

namespace kbit::cuda {

double CudaBackend::sum_of_squares(std::span<const Tensor> tensors) {
  const auto blocks_of = [](const Tensor& x) {
    return std::min<std::int64_t>(vec8s_for(1, x.rows() * x.cols()).x, 512);
  };
  const Tensor sums = temporary(
      DType::float32,
      std::transform_reduce(tensors.begin(), tensors.end(), 0L, std::plus(), blocks_of), 1);
  std::int64_t first = 0;
  for (const Tensor& x : tensors) {
    stream_->launch(SumSquares{x.data<float>(), x.rows() * x.cols(), sums.data<float>(first)},
                    {blocks_of(x)});
    first += blocks_of(x);
  }
  const std::vector<float> parts = download<float>(sums);
  return std::accumulate(parts.begin(), parts.end(), 0.0);
}

MomentMap CudaBackend::moment_map_on_device(UpdateRule rule, int moment) {
  const quant::DynamicMap& map = moment_map(rule, moment);
  auto& [values, grid] = moment_maps_[&map];
  if (!grid) {
    values = upload(map.values());
    grid = allocate(DType::uint8, 1, std::ssize(map.grid()));
    write(grid, map.grid().data());
  }
  return {values.data<float>(), grid.data<std::uint8_t>()};
}

void CudaBackend::optimize(const Tensor& parameter, const Tensor& gradient,
                           std::int64_t first_block, const Tensor& state,
                           const OptimizerStep& step) {
  const std::int64_t first = first_block * kStateBlock;
  Optimize optimize{.parameter = parameter.data<float>() + first,
                    .gradient = gradient.data<float>() + first,
                    .count = parameter.rows() * parameter.cols() - first,
                    .state = state.data<std::byte>(),
                    .row_bytes = state.cols(),
                    .moments = moment_count(step.rule),
                    .step = step};
  for (int k = 0; k < optimize.moments && step.eight_bit; ++k)
    optimize.maps[k] = moment_map_on_device(step.rule, k);
  stream_->launch(optimize, {state.rows()});
}

}  // namespace kbit::cuda
