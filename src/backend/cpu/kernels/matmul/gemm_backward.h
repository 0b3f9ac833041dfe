// The backward GEMM through quantized weights, in integers:
//
//   dx[tokens][cols] = dy[tokens][rows] · W[rows][cols]
//                    = Σ over K-blocks of (dy · H) · (Hᵀ · W) / n
//
// The sum runs over the rows of W, along which its scales change. So transpose.h requantizes W in
// K-blocks of 256 rows, and dy is quantized in the same K-blocks. Both first get the same Hadamard
// transform H of n points, with fixed sign flips. That leaves the product unchanged, but spreads a
// large value over its K-block, so that no outliers need to be set aside. With int32 sums one scale
// serves a whole K-block.
//
// The requantized weights are [panel of columns][block][word][column], as in Layout::int8, and dy
// is in GradientTiles.
#pragma once

#include "backend/cpu/kernels/matmul/amx.h"
#include "backend/cpu/kernels/matmul/integer_blocks.h"
#include "backend/cpu/kernels/matmul/line_prefetcher.h"

namespace kbit::cpu {

struct HadamardSigns {
  /// The signs of a bent function, so that a mean which the values share is spread evenly too.
  alignas(kLine) float bent[kKBlock];
  /// by_lane[b] is negative in the lanes whose number has bit b.
  float by_lane[4][16];
};

inline constexpr HadamardSigns kSigns = [] {
  HadamardSigns signs{};
  for (int i = 0; i < kKBlock; ++i) {
    signs.bent[i] = __builtin_parity(i & i >> 1 & 0x55) != 0 ? -1 : 1;
    if (i < 4 * 16) signs.by_lane[i / 16][i % 16] = (i >> i / 16 & 1) != 0 ? -1 : 1;
  }
  return signs;
}();

/// The fast Walsh-Hadamard transform of a K-block of one token's gradient, or of one column of W.
template <class V, int Blocks>
struct Hadamard {
  using F = typename V::F;
  static constexpr int kBlockVectors = kBlock / V::kLanes;
  static constexpr int kVectors = Blocks * kBlockVectors;
  /// A short K-block transforms each block by itself.
  static constexpr int kHadamardVectors = Blocks == kBlocksPerKBlock ? kVectors : kBlockVectors;
  /// int16 sums have finer scales, and so can do without the butterflies across lanes.
  static constexpr int kHadamardLanes = V::kInt16Sums ? 1 : V::kLanes;
  /// The transform's size, which is also the factor by which dot products grow.
  static constexpr int kPoints = kHadamardVectors * kHadamardLanes;

  KBIT_INLINE explicit Hadamard(const float* x) {
    KBIT_UNROLL
    for (int i = 0; i < kVectors; ++i)
      vectors[i] =
          butterfly_lanes<1>(V::load(x + i * V::kLanes) * V::load(kSigns.bent + i * V::kLanes));
    butterfly_vectors<1>();
  }

  /// The largest magnitude that each lane has in some blocks.
  KBIT_INLINE F top(int first, int count) const {
    F tops[2] = {V::splat(0), V::splat(0)};
    KBIT_UNROLL
    for (int i = 0; i < count * kBlockVectors; ++i)
      tops[i % 2] = V::max(tops[i % 2], V::abs(vectors[first * kBlockVectors + i]));
    return V::max(tops[0], tops[1]);
  }

  /// A sum that is not finite if any input was not, since the transform spreads such a value to all
  /// its outputs.
  KBIT_INLINE float sample() const {
    F sum = vectors[0];
    KBIT_UNROLL
    for (int i = kHadamardVectors; i < kVectors; i += kHadamardVectors) sum = sum + vectors[i];
    return V::first(kHadamardLanes == 1 ? Math<V>::sum_across(sum) : sum);
  }

  KBIT_INLINE void store(float* out) const {
    KBIT_UNROLL
    for (int i = 0; i < kVectors; ++i) V::store(out + i * V::kLanes, vectors[i]);
  }

  F vectors[kVectors];

 private:
  template <int Distance>
  KBIT_INLINE static F butterfly_lanes(F x) {
    if constexpr (Distance == kHadamardLanes) {
      return x;
    } else {
      const F signs = V::load(kSigns.by_lane[__builtin_ctz(Distance)]);
      return butterfly_lanes<2 * Distance>(V::fma(x, signs, V::template swap<Distance>(x)));
    }
  }

  template <int Distance>
  KBIT_INLINE void butterfly_vectors() {
    KBIT_UNROLL
    for (int pair = 0; pair < kVectors / 2; ++pair) {
      const int i = pair + pair / Distance * Distance;
      const F a = vectors[i];
      const F b = vectors[i + Distance];
      vectors[i] = a + b;
      vectors[i + Distance] = a - b;
    }
    if constexpr (2 * Distance < kHadamardVectors) butterfly_vectors<2 * Distance>();
  }
};

template <class V>
class BackwardGemm {
 public:
  /// A panel's K-block is kBlocksPerKBlock of these. With int32 sums, the first one's scales serve
  /// all.
  using Weights = ByteBlocks<V, false, float, 1>;
  static constexpr size_t kPanelBytes = kBlocksPerKBlock * Weights::kBytes;
  static_assert(kPanelBytes == 2 * V::kLanes * kKBlockColumnBytes);

  static void quantize_gradient(float* x, std::int64_t step, int tokens, int blocks,
                                GradientTile& tile) {
    with_count<kBlocksPerKBlock>(blocks, [&]<int Blocks>(Count<Blocks>) {
      // Two passes let the tokens' long dependency chains overlap.
      F factors[kTokens];
      for (int t = 0; t < tokens; ++t) {
        const Hadamard<V, Blocks> transformed(x + t * step);
        transformed.store(x + t * step);
        // Quantizing must not hide a value that is not finite.
        tile.scales[t] = 0 * transformed.sample();
        if constexpr (!V::kInt16Sums) {
          const F top = M::max_across(transformed.top(0, Blocks));
          factors[t] = V::splat(127) / V::max(top, V::splat(127 * PrepareActivations<V>::kMinStep));
          tile.scales[t] += V::first(top) * (1.0F / 127);
        }
      }
      for (int t = 0; t < tokens; ++t, x += step) {
        QuantizedBlock* out = &tile.blocks[0][t];
        if constexpr (V::kInt16Sums) {
          tile.scales[t] +=
              PrepareActivations<V>::quantize_for_int16_sums(x, Blocks, out, kMaxTileTokens);
        } else {
          round<Blocks>(x, factors[t], out);
        }
      }
    });
  }

  static void multiply(const BackwardGemmArgs& args) {
    const BackwardGemmArgs p = args;
    const int groups = (p.panels + kPanels - 1) / kPanels;
    const int input_lines = lines_for(sizeof(GradientTile), groups * p.blocks);
    const int weight_lines = lines_for(p.panels * kPanelBytes, groups * p.tile_count * p.blocks);
    const std::int64_t stride = std::int64_t{p.panels} * kRows;
    LinePrefetcher<V> weights{p.next_weights, weight_lines};
    LinePrefetcher<V> inputs{reinterpret_cast<const std::byte*>(p.next_tiles), input_lines};
    for (int panel = 0; panel < p.panels; panel += kPanels) {
      const std::byte* own = p.weights + panel * kPanelBytes;
      with_count<kPanels>(p.panels - panel, [&]<int Panels>(Count<Panels>) {
        for (int tile = 0; tile < p.tile_count;) {
          float* out = p.out + tile * kTokens * stride + panel * kRows;
          if constexpr (HasAmx<V>) {
            if (tile + 2 <= p.tile_count) {
              for (int b = 0; b < 2 * p.blocks; ++b) {
                weights.step();
                inputs.step();
              }
              AmxGemm<V>::template add_k_block<Weights>(own, p.blocks, p.tiles + tile, out, stride,
                                                        p.adds);
              tile += 2;
              continue;
            }
          }
          add<Panels>(own, p.blocks, p.tiles[tile++], out, stride, p.adds, weights, inputs,
                      p.prefetches);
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
  static_assert(kTokens <= kMaxTileTokens);
  static constexpr int kPanels = kTilePanels<V>;
  using Words = typename Weights::Words;

  static int lines_for(size_t bytes, int steps) {
    return static_cast<int>((bytes + steps * kLine - 1) / (steps * kLine));
  }

  template <int Blocks>
  KBIT_INLINE static void round(const float* x, const F& factor, QuantizedBlock* out) {
    I total = V::splat_int(0);
    KBIT_UNROLL
    for (int b = 0; b < Blocks; ++b) {
      const auto [first, second] = PrepareActivations<V>::round_values(
          x + b * kBlock, factor, out[b * kMaxTileTokens].values);
      total = V::add(total, V::add(first, second));
    }
    const float sum = V::first(V::as_float(PrepareActivations<V>::int_sum_across(total)));
    out->start[0] = -V::kZeroPoint * __builtin_bit_cast(std::int32_t, sum);
  }

  template <int Panels>
  [[gnu::noinline]] static void add(const std::byte* k_block, int blocks, const GradientTile& tile,
                                    float* out, std::int64_t stride, bool adds,
                                    LinePrefetcher<V>& all_weights, LinePrefetcher<V>& all_inputs,
                                    PrefetchQueue* prefetches) {
    constexpr int kVectors = 2 * Panels;
    const auto each = [](const auto& visit) KBIT_LAMBDA {
      KBIT_UNROLL
      for (int t = 0; t < kTokens; ++t) {
        KBIT_UNROLL
        for (int v = 0; v < kVectors; ++v) visit(t, v);
      }
    };
    LinePrefetcher<V> weights = all_weights;
    LinePrefetcher<V> inputs = all_inputs;
    const auto for_blocks = [&](const auto& visit) KBIT_LAMBDA {
      if (blocks < 1) __builtin_unreachable();
#pragma GCC unroll 1
      for (int b = 0; b < blocks; ++b) {
        weights.step();
        inputs.step();
        issue_prefetch(prefetches);
        const auto* next = reinterpret_cast<const std::byte*>(&tile + 1) + b * 8 * kLine;
        visit(k_block + b * Weights::kBytes, tile.blocks[b],
              [next](int eighth) KBIT_LAMBDA { __builtin_prefetch(next + eighth * kLine); });
      }
      all_weights = weights;
      all_inputs = inputs;
    };

    using Block = IntegerBlock<V, false, 1, kTokens>;
    if constexpr (V::kInt16Sums) {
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
        Block::template add_eights<8>(Words{block, block + kPanelBytes}, x, 0, sums, tick);
      });
      F scales[kVectors];
      KBIT_UNROLL
      for (int v = 0; v < kVectors; ++v)
        scales[v] = V::load(Weights::scales(k_block + v / 2 * kPanelBytes) + v % 2 * kLanes);
      Block::add_to_rows(
          sums, scales, [&](int t) KBIT_LAMBDA { return &tile.scales[t]; }, out, stride, adds);
    }
  }
};

}  // namespace kbit::cpu
