#include "backend/ops/optimizer.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <utility>

#include "backend/ops/host_math.h"
#include "backend/optimizer.h"
#include "quant/dynamic_map.h"

namespace kbit {
namespace {

using BlockMoments = std::array<std::array<float, kStateBlock>, kMaxMoments>;

BlockMoments read_moments(const std::byte* row, const OptimizerStep& step) {
  BlockMoments moments{};
  if (!step.eight_bit) {
    std::memcpy(moments.data(), row, state_row_bytes(step.rule, false));
    return moments;
  }
  for (int k = 0; k < moment_count(step.rule); ++k) {
    const MomentCodes& stored = reinterpret_cast<const MomentCodes*>(row)[k];
    for (int i = 0; i < kStateBlock; ++i) {
      moments[k][i] = moment_map(step.rule, k).values()[stored.codes[i]] * stored.scale;
    }
  }
  return moments;
}

void write_moments(const BlockMoments& moments, int count, const OptimizerStep& step,
                   std::byte* row) {
  if (!step.eight_bit) {
    std::memcpy(row, moments.data(), state_row_bytes(step.rule, false));
    return;
  }
  for (int k = 0; k < moment_count(step.rule); ++k) {
    MomentCodes& stored = reinterpret_cast<MomentCodes*>(row)[k];
    stored.scale = 0;
    for (int i = 0; i < count; ++i) stored.scale = std::max(stored.scale, std::fabs(moments[k][i]));
    for (int i = 0; i < count; ++i) {
      stored.codes[i] = moment_map(step.rule, k).encode(moments[k][i] * (1 / stored.scale));
    }
  }
}

/// Updates element `i` of the moments, and returns what the learning rate multiplies.
double update_direction(const OptimizerStep& step, double g, BlockMoments& moments, int i) {
  const auto blend = [&](int k, MovingAverage by, double value) {
    return static_cast<double>(by.keep) * moments[k][i] + by.take * value;
  };
  const auto advance = [&](int k, MovingAverage by, double value) -> double {
    return moments[k][i] = static_cast<float>(blend(k, by, value));
  };
  switch (step.rule) {
    case UpdateRule::adamw:
    case UpdateRule::ademamix: {
      double mean = advance(0, step.first, g) / step.correction1;
      if (step.rule == UpdateRule::ademamix) mean += step.alpha * advance(2, step.slow, g);
      return mean / (std::sqrt(advance(1, step.second, g * g)) / step.correction2 + step.epsilon);
    }
    case UpdateRule::lion: {
      const double mean = blend(0, step.first, g);
      advance(0, step.second, g);
      return mean == 0 ? 0 : std::copysign(1.0, mean);
    }
    case UpdateRule::rmsprop:
      return g / (std::sqrt(advance(0, step.second, g * g)) + step.epsilon);
    case UpdateRule::momentum:
      return advance(0, step.first, g);
    case UpdateRule::sgd:
      break;
  }
  return g;
}

}  // namespace

double OptimizerOps::sum_of_squares(std::span<const Tensor> tensors) {
  double total = 0;
  for (const Tensor& x : tensors) {
    const auto values = on_host(x);
    total += host_math::dot(values[0], values[0], x.rows() * x.cols());
  }
  return total;
}

void OptimizerOps::optimize(const Tensor& parameter, const Tensor& gradient,
                            std::int64_t first_block, const Tensor& state,
                            const OptimizerStep& step) {
  const auto values = on_host(parameter);
  const auto gradients = on_host(gradient);
  const auto host_state = on_host<std::byte>(state);
  const std::int64_t size = parameter.rows() * parameter.cols();
  for (std::int64_t row = 0; row < state.rows(); ++row) {
    const std::int64_t first = (first_block + row) * kStateBlock;
    const auto count = static_cast<int>(std::min<std::int64_t>(kStateBlock, size - first));
    BlockMoments moments = read_moments(host_state[row], step);
    for (int i = 0; i < count; ++i) {
      const double p = values[0][first + i];
      const double given = std::exchange(gradients[0][first + i], 0);
      const double g = step.gradient_scale * given + step.l2 * p;
      values[0][first + i] = static_cast<float>(
          p * step.decay_factor - step.learning_rate * update_direction(step, g, moments, i));
    }
    write_moments(moments, count, step, host_state[row]);
  }
  values.commit();
  gradients.commit();
  host_state.commit();
}

}  // namespace kbit
