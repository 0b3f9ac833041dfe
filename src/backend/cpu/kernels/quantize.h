// Weight quantization at load time. For each block or row of weights w, with absmax = max |w|:
//
//   codes   NF4 or FP4: the code nearest to w / absmax, by binary search (Dettmers et al., 2023)
//   row     LLM.int8: round(127 · w / absmax), through float16 (Dettmers et al., 2022)
//   bytes   the LM head: round(125 · w / absmax) for each 64 weights
//
// The first two give bitsandbytes' bits, in its layout: see quant/four_bit.h and quant/int8.h.
#pragma once

#include "backend/cpu/kernels/vector_math.h"
#include "quant/four_bit.h"

namespace kbit::cpu {

template <class V>
struct Quantize {
  using F = typename V::F;
  using I = typename V::I;
  using M = Math<V>;
  static constexpr int kLanes = V::kLanes;

  static void codes(const std::byte* data, DType dtype, std::int64_t blocks, int block_size,
                    const quant::CodeBook& book, std::uint8_t* out, float* scales) {
    // The thresholds that each level of a binary search can meet.
    const float* t = book.thresholds;
    const F root = V::splat(t[7]);
    const float second[4] = {t[3], t[11]};
    const float third[4] = {t[1], t[5], t[9], t[13]};
    const float fourth[8] = {t[0], t[2], t[4], t[6], t[8], t[10], t[12], t[14]};

    const I ranked = V::byte_table(book.ranked);

    with_elements(data, dtype, [&](const auto* weights) {
      // Finding a run of scales first takes their latency out of the search.
      constexpr std::int64_t kRun = 16;
      for (std::int64_t first = 0; first < blocks; first += kRun) {
        const std::int64_t end = M::lesser(blocks, first + kRun);
        for (std::int64_t b = first; b < end; ++b) {
          scales[b] = M::largest_magnitude(weights + b * block_size, block_size);
        }
        for (std::int64_t b = first; b < end; ++b) {
          const F inverse =
              V::splat(1 / (scales[b] < quant::kMinScale ? quant::kMinScale : scales[b]));
          for (std::int64_t i = b * block_size; i < (b + 1) * block_size; i += kLanes) {
            __builtin_prefetch(weights + i + kRun * block_size);
            const F x = V::load(weights + i) * inverse;
            I rank = V::descend(V::splat_int(0), x, root);
            rank = V::descend(rank, x, V::template look_up<4>(second, rank));
            rank = V::descend(rank, x, V::template look_up<4>(third, rank));
            rank = V::descend(rank, x, V::template look_up<8>(fourth, rank));
            V::store_nibbles(out + (i >> 1),
                             V::bit_and(V::look_up_bytes(ranked, rank), V::splat_int(15)));
          }
        }
      }
    });
  }

  static float row(const std::byte* data, DType dtype, std::int64_t count, float* scratch,
                   std::int8_t* out) {
    const std::int64_t whole = count / kLanes * kLanes;
    with_elements(data, dtype, [&](const auto* weights) {
      for (std::int64_t i = 0; i < whole; i += kLanes) {
        V::store(scratch + i, V::through_float16(V::load(weights + i)));
      }
    });
    if (whole < count) {
      float rest[kLanes] = {};
      convert(data + whole * size_of(dtype), dtype, rest, DType::float32, count - whole);
      V::store(scratch + whole, V::through_float16(V::load(rest)));
    }
    const float scale = M::largest_magnitude(scratch, count);
    const F factor = M::int8_factor(scale);
    for (std::int64_t i = 0; i < count; i += kLanes) {
      std::int8_t rest[kLanes];
      V::store_bytes(i < whole ? out + i : rest, V::round(V::load(scratch + i) * factor));
      if (i == whole) std::memcpy(out + i, rest, count - whole);
    }
    return scale;
  }

  static void halves(const float* x, std::int64_t count, float factor, Float16* out) {
    for (std::int64_t i = 0; i < count; i += kLanes)
      V::store(out + i, M::load_some(x + i, count - i) * V::splat(factor));
  }

  static void bytes(const std::byte* data, DType dtype, std::int64_t blocks, std::int8_t* out,
                    float* scales) {
    with_elements(data, dtype, [&](const auto* weights) {
      for (std::int64_t b = 0; b < blocks; ++b) {
        scales[b] = M::largest_magnitude(weights + b * kBlock, kBlock) / kBitPlaneMax;
      }
      for (std::int64_t b = 0; b < blocks; ++b) {
        const F inverse = V::splat(scales[b] > quant::kMinScale ? 1 / scales[b] : 0);
        for (std::int64_t i = b * kBlock; i < (b + 1) * kBlock; i += kLanes) {
          V::store_evens_first(out + i, V::round(V::load(weights + i) * inverse));
        }
      }
    });
  }
};

}  // namespace kbit::cpu
