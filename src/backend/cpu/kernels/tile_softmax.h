// The softmax of attention in training, on one tile of scores. A row is a key and a vector's lanes
// are queries, so nothing is summed across lanes. For each query:
//
//   s = softcap(q · k) + ALiBi + mask                 k is already scaled
//   e = exp(s - top),   p = e / Σ e                   the sums run over all tiles
//   d(q · k) = softcap′ · p ∘ (dp - Σ p ∘ dp)
//
// This is the online softmax of Milakov and Gimelshein (2018), but `top` may lag a little behind
// the largest score so far. So it seldom changes, and the sums seldom need rescaling.
#pragma once

#include "backend/cpu/kernels/vector_math.h"

namespace kbit::cpu {

template <class V>
class TileSoftmax {
 public:
  static bool forward(const ScoreTile& tile, SoftmaxState& state) {
    adjust(tile);
    bool rescales = false;
    for_queries(tile, [&]<int Vectors>(Count<Vectors>, int first) {
      rescales = raise_tops<Vectors>(tile, first, state) || rescales;
      if (tile.gradients != nullptr) return exponentiate<Vectors, true>(tile, first, state);
      exponentiate<Vectors, false>(tile, first, state);
    });
    return rescales;
  }

  static void backward(const ScoreTile& tile, const float* tops, const SoftmaxState& state,
                       const float* dots) {
    for_queries(tile, [&]<int Vectors>(Count<Vectors>, int first) {
      differentiate<Vectors>(tile, first, tops, state);
    });
    if (tile.softcap == 0) return;
    for_vectors(tile, [&](int key, int query) KBIT_LAMBDA {
      const int at = key * kAttentionTile + query;
      const F score = M::apply_softcap(V::load(dots + at), tile.softcap);
      V::store(tile.gradients + at,
               V::load(tile.gradients + at) * M::softcap_derivative(score, tile.softcap));
    });
  }

 private:
  using F = typename V::F;
  using M = Math<V>;
  static constexpr int kLanes = V::kLanes;
  /// How far a score may exceed `top`.
  static constexpr float kMaxLag = 4;

  /// Calls `visit(Count<vectors>(), first)` for a few vectors of queries at a time, so that their
  /// dependency chains overlap.
  template <class Visitor>
  KBIT_INLINE static void for_queries(const ScoreTile& tile, const Visitor& visit) {
    constexpr int kMost = kLanes / 4;
    for (int first = 0; first < tile.queries; first += kMost * kLanes) {
      with_count<kMost>((tile.queries - first) / kLanes,
                        [&](auto vectors) KBIT_LAMBDA { visit(vectors, first); });
    }
  }

  template <class Visitor>
  KBIT_INLINE static void for_vectors(const ScoreTile& tile, const Visitor& visit) {
    for (int key = 0; key < tile.keys; ++key) {
      for (int query = 0; query < tile.queries; query += kLanes) visit(key, query);
    }
  }

  /// Calls `visit(vector, its first lane)`.
  template <int Vectors, class Visitor>
  KBIT_INLINE static void each(const Visitor& visit) {
    KBIT_UNROLL
    for (int v = 0; v < Vectors; ++v) visit(v, v * kLanes);
  }

  /// Replaces x by exp(x) within 3 ulp, in fewer steps than `Math::exp`. No result is much smaller
  /// than kMinProbability, so its square is not subnormal. It keeps NaN.
  template <int Vectors>
  KBIT_INLINE static void exp_in_place(F (&x)[Vectors]) {
    // These give 2ʳ for r within ±0.5, with the least relative error.
    static constexpr float kSeries[]{1.32647273e-3F, 9.67151299e-3F, 5.55073358e-2F,
                                     0.240222424F,   0.693147004F,   1};
    const F log2_e = V::splat(1.44269504F);
    // Adding this rounds to an integer, and leaves it in the lowest bits as a float's exponent.
    const F offset = V::splat(0x1.8p23F + 127);
    F power[Vectors];
    F r[Vectors];
    each<Vectors>([&](int v, int) KBIT_LAMBDA { x[v] = V::max(V::splat(-42), x[v]); });
    each<Vectors>([&](int v, int) KBIT_LAMBDA { power[v] = V::fma(x[v], log2_e, offset); });
    each<Vectors>([&](int v, int) KBIT_LAMBDA {
      r[v] = V::fma(x[v], log2_e, offset - power[v]);
      x[v] = V::splat(kSeries[0]);
    });
    KBIT_UNROLL
    for (int i = 1; i < 6; ++i)
      each<Vectors>([&](int v, int)
                        KBIT_LAMBDA { x[v] = V::fma(x[v], r[v], V::splat(kSeries[i])); });
    each<Vectors>([&](int v, int) KBIT_LAMBDA {
      x[v] = x[v] * V::as_float(V::shift_left(V::as_ints(power[v]), 23));
    });
  }

  /// Applies the softcap, ALiBi and the mask. Most tiles need none of them.
  static void adjust(const ScoreTile& given) {
    const ScoreTile tile = given;
    const bool is_masked =
        tile.distance < tile.keys - 1 || tile.distance + tile.queries > tile.window;
    if (!is_masked && tile.slope == 0 && tile.softcap == 0) return;
    const F masked = V::splat(-kInfinity);
    const F farthest = V::splat(static_cast<float>(tile.window - 1));
    for_vectors(tile, [&](int key, int query) KBIT_LAMBDA {
      float* at = tile.scores + key * kAttentionTile + query;
      F score = V::load(at);
      if (tile.softcap != 0) score = M::apply_softcap(score, tile.softcap);
      const F distance =
          M::lane_numbers() + V::splat(static_cast<float>(tile.distance + query - key));
      score = V::fma(distance, V::splat(-tile.slope), score);
      score = V::if_greater(V::splat(0), distance, masked, score);
      V::store(at, V::if_greater(distance, farthest, masked, score));
    });
  }

  /// Updates `tops` and `corrections`, and returns whether any top has changed.
  template <int Vectors>
  static bool raise_tops(const ScoreTile& tile, int first, SoftmaxState& state) {
    const float* const scores = tile.scores + first;
    F largest[Vectors];
    each<Vectors>([&](int v, int) KBIT_LAMBDA { largest[v] = V::splat(-kInfinity); });
    for (int row = 0; row < tile.keys * kAttentionTile; row += kAttentionTile) {
      each<Vectors>([&](int v, int i) KBIT_LAMBDA {
        largest[v] = V::max(largest[v], V::load(scores + row + i));
      });
    }
    unsigned changes = 0;
    each<Vectors>([&](int v, int i) KBIT_LAMBDA {
      const F before = V::load(state.tops + first + i);
      const F top = V::if_greater(largest[v], before + V::splat(kMaxLag), largest[v], before);
      changes |= V::greater_bits(top, before);
      V::store(state.tops + first + i, top);
      V::store(state.corrections + first + i, M::exp(before - top));
    });
    return changes != 0;
  }

  template <int Vectors, bool HasGradients>
  static void exponentiate(const ScoreTile& tile, int first, SoftmaxState& state) {
    float* const scores = tile.scores + first;
    const float* const gradients = HasGradients ? tile.gradients + first : nullptr;
    const int end = tile.keys * kAttentionTile;
    F tops[Vectors];
    F totals[Vectors];
    F weighted[Vectors];
    each<Vectors>([&](int v, int i) KBIT_LAMBDA {
      tops[v] = V::load(state.tops + first + i);
      totals[v] = weighted[v] = V::splat(0);
    });
    for (int row = 0; row < end; row += kAttentionTile) {
      F e[Vectors];
      each<Vectors>([&](int v, int i) KBIT_LAMBDA { e[v] = V::load(scores + row + i) - tops[v]; });
      exp_in_place(e);
      each<Vectors>([&](int v, int i) KBIT_LAMBDA {
        V::store(scores + row + i, e[v]);
        totals[v] = totals[v] + e[v];
        if constexpr (HasGradients)
          weighted[v] = V::fma(e[v], V::load(gradients + row + i), weighted[v]);
      });
    }
    each<Vectors>([&](int v, int i) KBIT_LAMBDA {
      const int at = first + i;
      const F correction = V::load(state.corrections + at);
      V::store(state.totals + at, V::fma(V::load(state.totals + at), correction, totals[v]));
      V::store(state.weighted + at, V::fma(V::load(state.weighted + at), correction, weighted[v]));
    });
  }

  template <int Vectors>
  static void differentiate(const ScoreTile& tile, int first, const float* tops,
                            const SoftmaxState& state) {
    float* const scores = tile.scores + first;
    float* const gradients = tile.gradients + first;
    const int end = tile.keys * kAttentionTile;
    F factors[Vectors];
    F means[Vectors];
    each<Vectors>([&](int v, int i) KBIT_LAMBDA {
      const int at = first + i;
      const F total = V::load(state.totals + at);
      const F factor = M::exp(V::load(tops + at) - V::load(state.tops + at)) / total;
      // A smaller factor would give only negligible probabilities, some of them subnormal.
      factors[v] = V::if_greater(V::splat(kMinProbability / 32), factor, V::splat(0), factor);
      means[v] = V::load(state.weighted + at) / total;
    });
    for (int row = 0; row < end; row += kAttentionTile) {
      each<Vectors>([&](int v, int i) KBIT_LAMBDA {
        F probability = V::load(scores + row + i) * factors[v];
        probability =
            V::if_greater(V::splat(kMinProbability), probability, V::splat(0), probability);
        V::store(scores + row + i, probability);
        V::store(gradients + row + i, probability * (V::load(gradients + row + i) - means[v]));
      });
    }
  }
};

}  // namespace kbit::cpu
