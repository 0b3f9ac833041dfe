// The GEMM's microkernel on AMX: blocks of int8 weights times two tiles of tokens. A vector's 16
// words in a block are already the rows of an AMX tile register, and so are a tile's tokens. Each
// block has its own scales, so its int32 sums go back to the vector unit, which scales them as
// IntegerBlock does.
#pragma once

#include "backend/cpu/kernels/vector_math.h"

namespace kbit::cpu {

/// The operand of `ldtilecfg`.
struct alignas(64) AmxTileConfig {
  std::uint8_t palette;
  std::uint8_t reserved[15];
  std::uint16_t row_bytes[16];
  std::uint8_t rows[16];
};

template <class V>
concept HasAmx = requires { V::release_registers(); };

template <class V>
class AmxGemm {
 public:
  static constexpr int kTokens = 2 * V::kTileTokens;

  static void configure() {
    static constexpr std::uint8_t kTile = V::kTileTokens;
    static constexpr AmxTileConfig kShapes{
        .palette = 1,
        .row_bytes = {64, 64, 64, 64, 64, 64, 64, 64},
        .rows = {kTile, kTile, kTile, kTile, kTile, kTile, kBlock / 4, kBlock / 4}};
    V::configure_registers(kShapes);
  }

  /// Does what `add_tile` does, for two tiles. The second starts `blocks` blocks after the first.
  template <class Format>
  [[gnu::noinline]] static void add(const std::byte* block, std::int64_t count,
                                    const QuantizedBlock* x, std::int64_t blocks, float* out,
                                    std::int64_t stride, bool is_first) {
    const std::int64_t second = blocks * V::kTileTokens;
    F sums[kTokens][2];
    each([&](int t, int v) KBIT_LAMBDA {
      sums[t][v] = is_first ? V::splat(0) : V::load(out + t * stride + v * kLanes);
    });
    // One block is multiplied while the one before it is scaled.
    alignas(64) Dots dots[2];
    multiply<Format::kIsSigned>(block, x, second, dots[0]);
    for (std::int64_t b = 0; b < count; ++b, block += Format::kBytes, x += V::kTileTokens) {
      if (b + 1 < count) {
        multiply<Format::kIsSigned>(block + Format::kBytes, x + V::kTileTokens, second,
                                    dots[(b + 1) % 2]);
      }
      const F scale[2] = {V::load(Format::scales(block)), V::load(Format::scales(block) + kLanes)};
      each([&](int t, int v) KBIT_LAMBDA {
        const QuantizedBlock& own = x[t / V::kTileTokens * second + t % V::kTileTokens];
        auto total = V::load_ints(dots[b % 2][t][v]);
        if constexpr (!Format::kIsSigned) total = V::add(total, V::splat_word(&own.start[0]));
        const F factor = scale[v] * V::as_float(V::splat_word(&own.scale[0]));
        sums[t][v] = V::fma(V::to_float(total), factor, sums[t][v]);
      });
    }
    each([&](int t, int v) KBIT_LAMBDA { V::store(out + t * stride + v * kLanes, sums[t][v]); });
  }

  /// Does what BackwardGemm::add does, for two tiles. The sums leave AMX only once.
  template <class Format>
  [[gnu::noinline]] static void add_k_block(const std::byte* k_block, int blocks,
                                            const GradientTile* tiles, float* out,
                                            std::int64_t stride, bool adds) {
    clear_sums();
    for (int b = 0; b < blocks; ++b)
      add_block<false>(k_block + b * Format::kBytes, tiles[0].blocks[b], tiles[1].blocks[b]);
    alignas(64) Dots dots;
    store_sums(dots);
    each([&](int t, int v) KBIT_LAMBDA {
      const GradientTile& tile = tiles[t / V::kTileTokens];
      const int token = t % V::kTileTokens;
      const auto start = V::splat_word(&tile.blocks[0][token].start[0]);
      const F factor = V::load(Format::scales(k_block) + v * kLanes) * V::splat(tile.scales[token]);
      float* at = out + t * stride + v * kLanes;
      V::store(at, V::fma(V::to_float(V::add(V::load_ints(dots[t][v]), start)), factor,
                          adds ? V::load(at) : V::splat(0)));
    });
  }

  /// Measures peak throughput like Roofline::peak_dots, on whole tile registers.
  static std::int64_t peak_dots(std::int64_t rounds) {
    static constexpr AmxTileConfig kShapes{.palette = 1,
                                           .row_bytes = {64, 64, 64, 64, 64, 64, 64, 64},
                                           .rows = {16, 16, 16, 16, 16, 16, 16, 16}};
    V::configure_registers(kShapes);
    const std::int64_t steps = (rounds + 7) / 8;
    for (std::int64_t step = 0; step < steps; ++step) dot_all<true>();
    V::release_registers();
    return steps * 4 * 16 * 16 * kBlock;
  }

 private:
  using F = typename V::F;
  static constexpr int kLanes = V::kLanes;
  static constexpr std::int64_t kVector = 4 * kLanes;
  using Dots = std::int32_t[kTokens][2][kLanes];

  template <class Visitor>
  KBIT_INLINE static void each(const Visitor& visit) {
    KBIT_UNROLL
    for (int t = 0; t < kTokens; ++t) {
      visit(t, 0);
      visit(t, 1);
    }
  }

  /// Registers 0 to 3 hold sums, 4 and 5 tokens, and 6 and 7 weights.
  template <bool Signed>
  KBIT_INLINE static void dot_all() {
    V::template dot_registers<0, 4, 6, Signed>();
    V::template dot_registers<1, 4, 7, Signed>();
    V::template dot_registers<2, 5, 6, Signed>();
    V::template dot_registers<3, 5, 7, Signed>();
  }

  template <bool Signed>
  KBIT_INLINE static void multiply(const std::byte* block, const QuantizedBlock* x,
                                   std::int64_t second, Dots& dots) {
    clear_sums();
    add_block<Signed>(block, x, x + second);
    store_sums(dots);
  }

  KBIT_INLINE static void clear_sums() {
    V::template clear_register<0>();
    V::template clear_register<1>();
    V::template clear_register<2>();
    V::template clear_register<3>();
  }

  template <bool Signed>
  KBIT_INLINE static void add_block(const std::byte* block, const QuantizedBlock* first,
                                    const QuantizedBlock* second) {
    V::template load_register<4>(first, sizeof(QuantizedBlock));
    V::template load_register<6>(block, 2 * kVector);
    V::template load_register<7>(block + kVector, 2 * kVector);
    V::template load_register<5>(second, sizeof(QuantizedBlock));
    dot_all<Signed>();
  }

  KBIT_INLINE static void store_sums(Dots& dots) {
    V::template store_register<0>(dots[0][0], 2 * kVector);
    V::template store_register<1>(dots[0][1], 2 * kVector);
    V::template store_register<2>(dots[V::kTileTokens][0], 2 * kVector);
    V::template store_register<3>(dots[V::kTileTokens][1], 2 * kVector);
  }
};

}  // namespace kbit::cpu
