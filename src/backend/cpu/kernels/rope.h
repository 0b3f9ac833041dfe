// RoPE (Su et al., 2021), in place on one token's heads, [heads][head_dim]:
//
//   (a, b) = (a cos θᵢ - b sin θᵢ, b cos θᵢ + a sin θᵢ),   i < pairs
//   NeoX: (a, b) = (x[i], x[pairs + i])        interleaved: (a, b) = (x[2i], x[2i + 1])
//
// `table` has the cosines and then the sines. A `direction` of -1 gives the inverse, which is also
// the backward pass. Values past 2 · pairs stay as they are (partial RoPE).
#pragma once

#include "backend/cpu/kernels/vector_math.h"

namespace kbit::cpu {

template <class V>
struct RopeKernels {
  using F = typename V::F;
  using M = Math<V>;
  static constexpr int kLanes = V::kLanes;

  static void rope_neox(float* x, int heads, int head_dim, const float* table, int pairs,
                        float direction) {
    for (int head = 0; head < heads; ++head, x += head_dim) {
      for (int i = 0; i < pairs; i += kLanes) {
        const int left = pairs - i;
        const F cos = M::load_some(table + i, left);
        const F sin = M::load_some(table + pairs + i, left) * V::splat(direction);
        const F a = M::load_some(x + i, left);
        const F b = M::load_some(x + pairs + i, left);
        M::store_some(x + i, left, a * cos - b * sin);
        M::store_some(x + pairs + i, left, b * cos + a * sin);
      }
    }
  }

  static void rope_interleaved(float* x, int heads, int head_dim, const float* table, int pairs,
                               float direction) {
    for (int i = 0; i < 2 * pairs; i += kLanes) {
      const int left = 2 * pairs - i;
      float cosines[kLanes] = {};
      float sines[kLanes] = {};
      for (int j = 0; j < M::lesser(left, kLanes); ++j) {
        cosines[j] = table[(i + j) / 2];
        sines[j] = table[pairs + (i + j) / 2] * (j % 2 == 0 ? -direction : direction);
      }
      for (int head = 0; head < heads; ++head) {
        float* at = x + head * head_dim + i;
        const F values = M::load_some(at, left);
        M::store_some(at, left,
                      values * V::load(cosines) + V::template swap<1>(values) * V::load(sines));
      }
    }
  }
};

}  // namespace kbit::cpu
