// Optimizer steps, divided among threads.
#include "backend/cpu/optimizer.h"

#include <array>
#include <numeric>

#include "backend/cpu/cpu_backend.h"
#include "quant/dynamic_map.h"

namespace kbit::cpu {

double CpuBackend::sum_of_squares(std::span<const Tensor> tensors) {
  const auto zone = machine_.zone("optimizer");
  // Runs of a fixed length make the sum the same for any number of threads.
  constexpr std::int64_t kRun = 4096;
  double total = 0;
  for (const Tensor& x : tensors) {
    const std::int64_t size = x.rows() * x.cols();
    const std::int64_t runs = divide_up(size, kRun);
    const Scratch<float> sums(*this, runs);
    machine_.for_each(runs, kRun, [&](std::int64_t run, int) {
      sums[run] = machine_.kernels.sum_of_squares(x.data<float>() + run * kRun,
                                                  std::min(kRun, size - run * kRun));
    });
    total += std::accumulate(sums.at(), sums.at(runs), 0.0);
  }
  return total;
}

void CpuBackend::optimize(const Tensor& parameter, const Tensor& gradient, std::int64_t first_block,
                          const Tensor& state, const OptimizerStep& step) {
  const auto zone = machine_.zone("optimizer");
  const int moments = moment_count(step.rule);
  std::array<MomentMap, kMaxMoments> maps{};
  for (int k = 0; step.eight_bit && k < moments; ++k) {
    const quant::DynamicMap& map = moment_map(step.rule, k);
    maps[k] = {map.values().data(), map.grid().data()};
  }
  const std::int64_t size = parameter.rows() * parameter.cols();
  // An optimizer step costs several times as much per value as an elementwise pass.
  machine_.for_each(state.rows(), 8 * kStateBlock, [&](std::int64_t row, int) {
    const std::int64_t first = (first_block + row) * kStateBlock;
    machine_.kernels.optimize({&step, moments, maps.data(), parameter.data<float>() + first,
                               gradient.data<float>() + first,
                               static_cast<int>(std::min<std::int64_t>(kStateBlock, size - first)),
                               state.data<std::byte>(row)});
  });
}

}  // namespace kbit::cpu
