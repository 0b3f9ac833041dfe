// Backward products in integers, a slab at a time: see GradientTile.
#pragma once

#include "backend/cpu/kernels/fetching.h"
#include "backend/cpu/kernels/integer_blocks.h"
#include "backend/cpu/kernels/matrix_unit.h"

namespace kbit::cpu {

struct MixingSigns {
  /// Those of a bent function, so that a mean which the values share is spread evenly too.
  alignas(kLine) float bent[kSlab];
  /// Negative where a lane's number has that bit.
  float by_lane[4][16];
};

inline constexpr MixingSigns kSigns = [] {
  MixingSigns signs{};
  for (int i = 0; i < kSlab; ++i) {
    signs.bent[i] = __builtin_parity(i & i >> 1 & 0x55) != 0 ? -1 : 1;
    if (i < 4 * 16) signs.by_lane[i / 16][i % 16] = (i >> i / 16 & 1) != 0 ? -1 : 1;
  }
  return signs;
}();

/// A slab of one token's gradient, or of one column of weights, after mixing.
template <class V, int Blocks>
struct Mixed {
  using F = typename V::F;
  static constexpr int kBlockVectors = kBlock / V::kLanes;
  static constexpr int kVectors = Blocks * kBlockVectors;
  /// A short slab mixes each block by itself.
  static constexpr int kMixingVectors = Blocks == kSlabBlocks ? kVectors : kBlockVectors;
  /// Narrow sums have finer scales, and so can do without the shuffles.
  static constexpr int kMixingLanes = V::kNarrowSums ? 1 : V::kLanes;
  /// How many values mix, and so the factor by which products grow.
  static constexpr int kPoints = kMixingVectors * kMixingLanes;

  KBIT_INLINE explicit Mixed(const float* x) {
    KBIT_UNROLL
    for (int i = 0; i < kVectors; ++i)
      vectors[i] = mix_lanes<1>(V::load(x + i * V::kLanes) * V::load(kSigns.bent + i * V::kLanes));
    mix_vectors<1>();
  }

  /// The largest magnitude that each lane has in some blocks.
  KBIT_INLINE F top(int first, int count) const {
    F tops[2] = {V::splat(0), V::splat(0)};
    KBIT_UNROLL
    for (int i = 0; i < count * kBlockVectors; ++i)
      tops[i % 2] = V::max(tops[i % 2], V::abs(vectors[first * kBlockVectors + i]));
    return V::max(tops[0], tops[1]);
  }

  /// A sum that is not finite if any value was not: mixing has spread that one to all it meets.
  KBIT_INLINE float sample() const {
    F sum = vectors[0];
    KBIT_UNROLL
    for (int i = kMixingVectors; i < kVectors; i += kMixingVectors) sum = sum + vectors[i];
    return V::first(kMixingLanes == 1 ? Math<V>::sum_across(sum) : sum);
  }

  KBIT_INLINE void store(float* out) const {
    KBIT_UNROLL
    for (int i = 0; i < kVectors; ++i) V::store(out + i * V::kLanes, vectors[i]);
  }

  F vectors[kVectors];

 private:
  template <int Distance>
  KBIT_INLINE static F mix_lanes(F x) {
    if constexpr (Distance == kMixingLanes) {
      return x;
    } else {
      const F signs = V::load(kSigns.by_lane[__builtin_ctz(Distance)]);
      return mix_lanes<2 * Distance>(V::fma(x, signs, V::template swap<Distance>(x)));
    }
  }

  template <int Distance>
  KBIT_INLINE void mix_vectors() {
    KBIT_UNROLL
    for (int pair = 0; pair < kVectors / 2; ++pair) {
      const int i = pair + pair / Distance * Distance;
      const F a = vectors[i];
      const F b = vectors[i + Distance];
      vectors[i] = a + b;
      vectors[i + Distance] = a - b;
    }
    if constexpr (2 * Distance < kMixingVectors) mix_vectors<2 * Distance>();
  }
};

template <class V>
class Slabs {
 public:
  /// A strip's slab is kSlabBlocks of these. With wide sums, the first one's scales serve all.
  using Weights = ByteBlocks<V, false, float, 1>;
  static constexpr size_t kStripBytes = kSlabBlocks * Weights::kBytes;
  static_assert(kStripBytes == 2 * V::kLanes * kSlabColumnBytes);

  static void round_gradient(float* x, std::int64_t step, int tokens, int blocks,
                             GradientTile& tile) {
    with_count<kSlabBlocks>(blocks, [&]<int Blocks>(Count<Blocks>) {
      // Two passes let the tokens' long chains of dependent steps overlap.
      F factors[kTokens];
      for (int t = 0; t < tokens; ++t) {
        const Mixed<V, Blocks> mixed(x + t * step);
        mixed.store(x + t * step);
        // Rounding must not hide a value that is not finite.
        tile.scales[t] = 0 * mixed.sample();
        if constexpr (!V::kNarrowSums) {
          const F top = M::max_across(mixed.top(0, Blocks));
          factors[t] = V::splat(127) / V::max(top, V::splat(127 * Prepare<V>::kLeastStep));
          tile.scales[t] += V::first(top) * (1.0F / 127);
        }
      }
      for (int t = 0; t < tokens; ++t, x += step) {
        QuantizedBlock* out = &tile.blocks[0][t];
        if constexpr (V::kNarrowSums) {
          tile.scales[t] += Prepare<V>::quantize_narrow(x, Blocks, out, kMostTileTokens);
        } else {
          round<Blocks>(x, factors[t], out);
        }
      }
    });
  }

  static void multiply(const SlabProduct& product) {
    const SlabProduct p = product;
    const int groups = (p.strips + kStrips - 1) / kStrips;
    const int input_lines = lines_for(sizeof(GradientTile), groups * p.blocks);
    const int weight_lines = lines_for(p.strips * kStripBytes, groups * p.tile_count * p.blocks);
    const std::int64_t stride = std::int64_t{p.strips} * kRows;
    Fetching<V> weights{p.next_weights, weight_lines};
    Fetching<V> inputs{reinterpret_cast<const std::byte*>(p.next_tiles), input_lines};
    for (int strip = 0; strip < p.strips; strip += kStrips) {
      const std::byte* own = p.weights + strip * kStripBytes;
      with_count<kStrips>(p.strips - strip, [&]<int Strips>(Count<Strips>) {
        for (int tile = 0; tile < p.tile_count;) {
          float* out = p.out + tile * kTokens * stride + strip * kRows;
          if constexpr (HasMatrixUnit<V>) {
            if (tile + 2 <= p.tile_count) {
              for (int b = 0; b < 2 * p.blocks; ++b) {
                weights.step();
                inputs.step();
              }
              MatrixUnit<V>::template add_slab<Weights>(own, p.blocks, p.tiles + tile, out, stride,
                                                        p.adds);
              tile += 2;
              continue;
            }
          }
          add<Strips>(own, p.blocks, p.tiles[tile++], out, stride, p.adds, weights, inputs,
                      p.wishes);
        }
      });
    }
  }

 private:
  using F = typename V::F;
  using I = typename V::I;
  using M = Math<V>;
  static constexpr int kLanes = V::kLanes;
  static constexpr int kRows = 2 * kLanes;
  static constexpr int kTokens = V::kTileTokens;
  static_assert(kTokens <= kMostTileTokens);
  static constexpr int kStrips = kTileStrips<V>;
  using Words = typename Weights::Words;

  static int lines_for(size_t bytes, int steps) {
    return static_cast<int>((bytes + steps * kLine - 1) / (steps * kLine));
  }

  template <int Blocks>
  KBIT_INLINE static void round(const float* x, const F& factor, QuantizedBlock* out) {
    I total = V::splat_int(0);
    KBIT_UNROLL
    for (int b = 0; b < Blocks; ++b) {
      const auto [first, second] =
          Prepare<V>::round_values(x + b * kBlock, factor, out[b * kMostTileTokens].values);
      total = V::add(total, V::add(first, second));
    }
    const float sum = V::first(V::as_float(Prepare<V>::int_sum_across(total)));
    out->start[0] = -V::kTableZero * __builtin_bit_cast(std::int32_t, sum);
  }

  template <int Strips>
  [[gnu::noinline]] static void add(const std::byte* slab, int blocks, const GradientTile& tile,
                                    float* out, std::int64_t stride, bool adds,
                                    Fetching<V>& all_weights, Fetching<V>& all_inputs,
                                    WishList* wishes) {
    constexpr int kVectors = 2 * Strips;
    const auto each = [](const auto& visit) KBIT_LAMBDA {
      KBIT_UNROLL
      for (int t = 0; t < kTokens; ++t) {
        KBIT_UNROLL
        for (int v = 0; v < kVectors; ++v) visit(t, v);
      }
    };
    Fetching<V> weights = all_weights;
    Fetching<V> inputs = all_inputs;
    const auto for_blocks = [&](const auto& visit) KBIT_LAMBDA {
      if (blocks < 1) __builtin_unreachable();
#pragma GCC unroll 1
      for (int b = 0; b < blocks; ++b) {
        weights.step();
        inputs.step();
        grant_any(wishes);
        const auto* next = reinterpret_cast<const std::byte*>(&tile + 1) + b * 8 * kLine;
        visit(slab + b * Weights::kBytes, tile.blocks[b],
              [next](int eighth) KBIT_LAMBDA { __builtin_prefetch(next + eighth * kLine); });
      }
      all_weights = weights;
      all_inputs = inputs;
    };

    using Block = IntegerBlock<V, false, 1, kTokens>;
    if constexpr (V::kNarrowSums) {
      F sums[kTokens][kVectors];
      each([&](int t, int v) KBIT_LAMBDA { sums[t][v] = V::splat(0); });
      for_blocks([&](const std::byte* block, const auto* x, const auto& tick) KBIT_LAMBDA {
        Block::add(Words{block}, Weights::scales(block), x, sums, tick);
      });
      each([&](int t, int v) KBIT_LAMBDA {
        float* at = out + t * stride + v * kLanes;
        V::store(at,
                 V::fma(sums[t][v], V::splat(tile.scales[t]), adds ? V::load(at) : V::splat(0)));
      });
    } else {
      I sums[kTokens][kVectors];
      each([&](int t, int v)
               KBIT_LAMBDA { sums[t][v] = V::splat_word(&tile.blocks[0][t].start[0]); });
      for_blocks([&](const std::byte* block, const auto* x, const auto& tick) KBIT_LAMBDA {
        Block::template add_eights<8>(Words{block, block + kStripBytes}, x, 0, sums, tick);
      });
      F scales[kVectors];
      KBIT_UNROLL
      for (int v = 0; v < kVectors; ++v)
        scales[v] = V::load(Weights::scales(slab + v / 2 * kStripBytes) + v % 2 * kLanes);
      Block::add_to_rows(
          sums, scales, [&](int t) KBIT_LAMBDA { return &tile.scales[t]; }, out, stride, adds);
    }
  }
};

}  // namespace kbit::cpu
