#include "backend/cuda/kernels/optimizer.h"
#include "backend/cuda/kernels/program.h"
#include "backend/cuda/kernels/vec8.h"

namespace kbit::cuda {
namespace {

KBIT_DEVICE void sum_squares(const SumSquares& a, Block<>& threads) {
  const std::int64_t step = std::int64_t{grid_size().x} * kBlockThreads;
  float sum = 0;
  for (std::int64_t first = flat_index(); first < a.count; first += kVecSize * step) {
    Vec8 x;
    each([&](int i) { x[i] = first + i * step < a.count ? a.values[first + i * step] : 0; });
    each([&](int i) { sum += x[i] * x[i]; });
  }
  sum = threads.reduce(sum, Sum());
  if (thread_index() == 0) a.sums[block_index().x] = sum;
}

/// Updates the moments, and returns the update that the learning rate multiplies.
KBIT_DEVICE float direction_of(const OptimizerStep& step, float g, float (&m)[kMaxMoments]) {
  const auto blend = [](MovingAverage by, float average, float value) {
    return by.keep * average + by.take * value;
  };
  switch (step.rule) {
    case UpdateRule::adamw:
    case UpdateRule::ademamix: {
      m[0] = blend(step.first, m[0], g);
      m[1] = blend(step.second, m[1], g * g);
      m[2] = blend(step.slow, m[2], g);
      const float slow = step.rule == UpdateRule::ademamix ? step.alpha * m[2] : 0;
      return (m[0] / step.correction1 + slow) / (sqrtf(m[1]) / step.correction2 + step.epsilon);
    }
    case UpdateRule::lion: {
      const float mean = blend(step.first, m[0], g);
      m[0] = blend(step.second, m[0], g);
      return mean == 0 ? 0 : copysignf(1, mean);
    }
    case UpdateRule::rmsprop:
      m[0] = blend(step.second, m[0], g * g);
      return g / (sqrtf(m[0]) + step.epsilon);
    case UpdateRule::momentum:
      return m[0] = blend(step.first, m[0], g);
    case UpdateRule::sgd:
      break;
  }
  return g;
}

KBIT_DEVICE void optimize(const Optimize& a, Block<kStateBlock>& threads) {
  const int own = thread_index();
  const std::int64_t index = std::int64_t{block_index().x} * kStateBlock + own;
  const bool exists = index < a.count;
  std::byte* row = a.state + block_index().x * a.row_bytes;
  auto* plain = reinterpret_cast<float*>(row);
  auto* coded = reinterpret_cast<MomentCodes*>(row);

  float moments[kMaxMoments] = {};
  if (exists) {
    each<kMaxMoments>([&](int k) {
      if (k >= a.moments) return;
      moments[k] = a.step.eight_bit ? a.maps[k].values[coded[k].codes[own]] * coded[k].scale
                                    : plain[k * kStateBlock + own];
    });
    const float p = a.parameter[index];
    const float g = a.step.gradient_scale * a.gradient[index] + a.step.l2 * p;
    a.gradient[index] = 0;
    a.parameter[index] =
        p * a.step.decay_factor - a.step.learning_rate * direction_of(a.step, g, moments);
  }
  each<kMaxMoments>([&](int k) {
    if (k >= a.moments) return;
    if (!a.step.eight_bit) {
      plain[k * kStateBlock + own] = moments[k];
      return;
    }
    const float scale = threads.reduce(fabsf(moments[k]), Max());
    const float point = (moments[k] * (1 / scale) + 1) * 32767.5F + 0.5F;
    if (own == 0) coded[k].scale = scale;
    if (exists)
      coded[k].codes[own] = a.maps[k].grid[static_cast<int>(fminf(65535, fmaxf(0, point)))];
  });
}

}  // namespace

void add_optimizer_kernels(KernelTable& table) {
  add_kernel<sum_squares>(table);
  add_kernel<optimize, kStateBlock>(table);
}

}  // namespace kbit::cuda
