// One optimizer step (AdamW, AdEMAMix, Lion, RMSprop or SGD) on a block of up to 256 parameters:
//
//   g = gradient_scale · gradient + l2 · p
//   p = decay_factor · p - learning rate · direction(g, moments)
//
// The block's state is [moment][256] floats, or for each moment 256 codes and an absmax scale, as
// in the 8-bit optimizers of Dettmers et al. (2021). The step clears the gradients.
#pragma once

#include "backend/cpu/kernels/vector_math.h"
#include "backend/cpu/optimizer.h"

namespace kbit::cpu {

template <class V>
struct Optimize {
  using F = typename V::F;
  using M = Math<V>;
  static constexpr int kLanes = V::kLanes;

  static float sum_of_squares(const float* x, std::int64_t count) {
    F sum = V::splat(0);
    for (std::int64_t i = 0; i < count; i += kLanes) {
      const F value = M::load_some(x + i, count - i);
      sum = V::fma(value, value, sum);
    }
    return V::first(M::sum_across(sum));
  }

  static void block(const OptimizerBlock& block) {
    if (!block.step->eight_bit) return update(block, reinterpret_cast<float*>(block.state));
    auto* stored = reinterpret_cast<MomentCodes*>(block.state);
    float moments[kMaxMoments * kStateBlock];
    for (int k = 0; k < block.moments; ++k) {
      dequantize(stored[k], block.maps[k], block.count, moments + k * kStateBlock);
    }
    update(block, moments);
    for (int k = 0; k < block.moments; ++k) {
      quantize(moments + k * kStateBlock, block.maps[k], block.count, stored[k]);
    }
  }

 private:
  /// The moments of a short block stay zero beyond its end.
  static void dequantize(const MomentCodes& stored, MomentMap map, int count, float* values) {
    const float scale = stored.scale;
    for (int i = 0; i < count; ++i) values[i] = map.values[stored.codes[i]] * scale;
    for (int i = count; i < kStateBlock; ++i) values[i] = 0;
  }

  /// Quantizes as DynamicMap::encode does, and overwrites `values`.
  static void quantize(float* values, MomentMap map, int count, MomentCodes& stored) {
    stored.scale = M::largest_magnitude(values, kStateBlock);
    const F inverse = V::splat(1 / stored.scale);
    for (int i = 0; i < kStateBlock; i += kLanes) {
      const F point =
          (V::load(values + i) * inverse + V::splat(1)) * V::splat(32767.5F) + V::splat(0.5F);
      V::store(values + i, V::min(V::max(point, V::splat(0)), V::splat(65535)));
    }
    for (int i = 0; i < count; ++i) stored.codes[i] = map.grid[static_cast<int>(values[i])];
  }

  static void update(const OptimizerBlock& block, float* moments) {
    const OptimizerStep step = *block.step;
    for (int i = 0; i < block.count; i += kLanes) {
      const int left = block.count - i;
      const F p = M::load_some(block.parameters + i, left);
      const F g = V::fma(V::splat(step.l2), p,
                         M::load_some(block.gradients + i, left) * V::splat(step.gradient_scale));
      const F move = direction(step, g, moments, i);
      M::store_some(block.parameters + i, left,
                    V::fma(V::splat(-step.learning_rate), move, p * V::splat(step.decay_factor)));
      M::store_some(block.gradients + i, left, V::splat(0));
    }
  }

  /// Updates the moments from element `i` on, and returns the update that the learning rate
  /// multiplies.
  KBIT_INLINE static F direction(const OptimizerStep& step, F g, float* moments, int i) {
    const auto blend = [&](int k, MovingAverage by, F value) KBIT_LAMBDA {
      return V::fma(V::splat(by.take), value,
                    V::load(moments + k * kStateBlock + i) * V::splat(by.keep));
    };
    const auto advance = [&](int k, MovingAverage by, F value) KBIT_LAMBDA {
      const F average = blend(k, by, value);
      V::store(moments + k * kStateBlock + i, average);
      return average;
    };
    const F zero = V::splat(0);
    const F epsilon = V::splat(step.epsilon);
    switch (step.rule) {
      case UpdateRule::adamw:
      case UpdateRule::ademamix: {
        F mean = advance(0, step.first, g) * V::splat(1 / step.correction1);
        if (step.rule == UpdateRule::ademamix) {
          mean = V::fma(V::splat(step.alpha), advance(2, step.slow, g), mean);
        }
        const F root = V::sqrt(advance(1, step.second, g * g));
        return mean / V::fma(root, V::splat(1 / step.correction2), epsilon);
      }
      case UpdateRule::lion: {
        const F mean = blend(0, step.first, g);
        advance(0, step.second, g);
        return V::if_greater(mean, zero, V::splat(1),
                             V::if_greater(zero, mean, V::splat(-1), zero));
      }
      case UpdateRule::rmsprop:
        return g / (V::sqrt(advance(0, step.second, g * g)) + epsilon);
      case UpdateRule::momentum:
        return advance(0, step.first, g);
      case UpdateRule::sgd:
        break;
    }
    return g;
  }
};

}  // namespace kbit::cpu
