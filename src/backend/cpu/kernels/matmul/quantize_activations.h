// Dynamic quantization of activations: turns one token's floats into the input of a matmul.
//
//   x[k] ≈ token scale · block scale · q[k] + outlier[k],   q in [-127, 127]
//
// Outliers are taken out first and kept as floats, the decomposition of LLM.int8 (Dettmers et al.,
// 2022). Each token is quantized by itself, so its result does not depend on the batch. The output
// is one QuantizedBlock for every 64 values: see Activations.
#pragma once

#include "backend/cpu/kernels/vector_math.h"
#include "quant/int8.h"

namespace kbit::cpu {

template <class V>
inline constexpr int kTableMax = V::kInt16Sums ? 64 : 127;

template <class V>
struct PrepareActivations {
  using F = typename V::F;
  using I = typename V::I;
  using M = Math<V>;
  static constexpr int kLanes = V::kLanes;
  static constexpr int kHalf = kBlock / 2;
  /// Keeps the reciprocal of a scale finite.
  static constexpr float kMinStep = 1e-37F;

  static void prepare(float* x, std::int64_t count, const Activations& input, std::int64_t token) {
    using Kind = InputForm::Kind;
    const std::int64_t width = input.tile_tokens;
    const std::int64_t entry = token / width * input.blocks * width + token % width;
    if (input.form.kind == Kind::floats || input.form.kind == Kind::pairs) {
      return copy_rounded(x, input, entry);
    }
    QuantizedToken& info = input.tokens[token];
    if (input.form.kind == Kind::summed_blocks) {
      SummedBlock* out = reinterpret_cast<SummedBlock*>(input.data) + entry;
      quantize(x, count, input, info, out);
      for (std::int64_t b = 0; b < input.blocks; ++b) sum_values(out[b * width]);
      return;
    }
    QuantizedBlock* out = reinterpret_cast<QuantizedBlock*>(input.data) + entry;
    if (input.form.kind == Kind::llm_int8) {
      return quantize_llm_int8(x, input.blocks, input.form.threshold, info, out, width);
    }
    quantize(x, count, input, info, out);
  }

  template <class Block>
  static void quantize(float* x, std::int64_t count, const Activations& input, QuantizedToken& info,
                       Block* out) {
    const std::int64_t width = input.tile_tokens;
    F sums[2] = {V::splat(0), V::splat(0)};
    for (std::int64_t i = 0; i < count; i += 2 * kLanes) {
      KBIT_UNROLL
      for (int v = 0; v < 2; ++v) sums[v] = sums[v] + V::abs(V::load(x + i + v * kLanes));
    }
    const float mean = V::first(M::sum_across(sums[0] + sums[1])) / static_cast<float>(count);
    const F limit = V::splat(mean * input.form.threshold + kMinStep);
    take_outliers(x, input.blocks, info,
                  [&](F value) { return V::greater_bits(V::abs(value), limit); });
    if constexpr (V::kInt16Sums) {
      info.scale = quantize_for_int16_sums(x, input.blocks, out, width);
    } else {
      info.scale = 1;
      for (int b = 0; b < input.blocks; b += kLanes)
        quantize_for_int32_sums(x + b * kBlock, M::lesser(kLanes, input.blocks - b),
                                out + b * width, width);
    }
    // Quantizing must not hide a value that is not finite.
    if (!(mean < kInfinity)) info.scale = __builtin_nanf("");
  }

  /// Fills in SummedBlock::sums, adding eight bytes at a time in a 64-bit word.
  KBIT_INLINE static void sum_values(SummedBlock& block) {
    constexpr std::uint64_t kEvenBytes = 0x00FF00FF00FF00FF;
    std::uint64_t words[kBlock / 8];
    std::memcpy(words, block.values, kBlock);
    std::int32_t quarters[4];
    KBIT_UNROLL
    for (int quarter = 0; quarter < 4; ++quarter) {
      const std::uint64_t first = words[2 * quarter] ^ 0x8080808080808080;
      const std::uint64_t second = words[2 * quarter + 1] ^ 0x8080808080808080;
      std::uint64_t pairs = (first & kEvenBytes) + (first >> 8 & kEvenBytes) +
                            (second & kEvenBytes) + (second >> 8 & kEvenBytes);
      pairs += pairs >> 32;
      // These are the two groups that int16 sums keep apart.
      const std::int32_t low = static_cast<std::uint16_t>(pairs) - 8 * 128;
      const std::int32_t high = static_cast<std::uint16_t>(pairs >> 16) - 8 * 128;
      const std::int32_t scales = V::kInt16Sums ? block.scale[quarter / 2] : 0x0001'0001;
      quarters[quarter] = low * (scales & 0xFFFF) + high * (scales >> 16);
    }
    KBIT_UNROLL
    for (int i = 0; i < 4; ++i)
      block.sums[i] = static_cast<float>(quarters[i] + (i % 2 == 0 ? quarters[i + 1] : 0));
  }

  static void copy_rounded(float* x, const Activations& input, std::int64_t entry) {
    const InputForm form = input.form;
    for (std::int64_t b = 0; b < input.blocks; ++b, x += kBlock, entry += input.tile_tokens) {
      float* out = form.kind == InputForm::Kind::floats
                       ? reinterpret_cast<float*>(input.data) + entry * kBlock
                       : x;
      for (int i = 0; i < kBlock; i += kLanes) {
        V::store(out + i, M::round_to(form.rounding, V::load(x + i)));
      }
      if (out != x) continue;
      for (int i = 0; i < kBlock; ++i) {
        std::memcpy(input.data + (entry * kBlock + i) * 2, reinterpret_cast<char*>(x + i) + 2, 2);
      }
    }
  }

  /// Moves the values whose bit `marks` sets from `x` to the token's list of outliers.
  template <class Marks>
  KBIT_INLINE static void take_outliers(float* x, std::int64_t blocks, QuantizedToken& token,
                                        const Marks& marks) {
    int found = 0;
    for (std::int64_t first = 0; first < blocks * kBlock; first += kBlock) {
      std::uint64_t bits = 0;
      KBIT_UNROLL
      for (int i = 0; i < kBlock; i += kLanes)
        bits |= std::uint64_t{marks(V::load(x + first + i))} << i;
      for (; bits != 0; bits &= bits - 1) {
        const auto column = static_cast<std::int32_t>(first + __builtin_ctzll(bits));
        token.outliers[found++] = {column, x[column]};
        x[column] = 0;
      }
    }
    token.outlier_count = found;
  }

  /// LLM.int8: one scale for the whole token.
  static void quantize_llm_int8(float* x, std::int64_t blocks, float threshold,
                                QuantizedToken& token, QuantizedBlock* out, std::int64_t stride) {
    // The float just under the threshold, so that the test can be "greater".
    const F least = V::max(V::through_float16(V::splat(threshold)), V::splat(0x1p-24F));
    const F limit = threshold > 0 ? V::as_float(V::add(V::as_ints(least), V::splat_int(-1)))
                                  : V::splat(kInfinity);
    take_outliers(x, blocks, token, [&](F value) {
      return V::greater_bits(V::abs(V::through_float16(value)), limit);
    });
    const std::int64_t count = blocks * kBlock;
    for (std::int64_t i = 0; i < count; i += kLanes)
      V::store(x + i, V::through_float16(V::load(x + i)));
    const float scale = M::largest_magnitude(x, count);
    token.scale = scale * quant::kActivationStep;
    for (std::int64_t b = 0; b < blocks; ++b) {
      // The block's scale is 1, as two int16 or as a float.
      round_block(x + b * kBlock, M::int8_factor(scale), V::kInt16Sums ? 0x0001'0001 : 0x3F80'0000,
                  out[b * stride]);
    }
  }

  /// Quantizes for int32 sums, with one float scale per block, and up to kLanes blocks at once.
  template <class Block>
  static void quantize_for_int32_sums(const float* x, int blocks, Block* out, std::int64_t stride) {
    F tops[kLanes];
    KBIT_UNROLL
    for (int b = 0; b < kLanes; ++b) {
      tops[b] = V::splat(127 * kMinStep);
      if (b >= blocks) continue;
      KBIT_UNROLL
      for (int i = 0; i < kBlock; i += kLanes)
        tops[b] = V::max(tops[b], V::abs(V::load(x + b * kBlock + i)));
    }
    const F step = M::max_of_each(tops) / V::splat(127);
    float steps[kLanes];
    float inverses[kLanes];
    V::store(steps, step);
    V::store(inverses, V::splat(1) / step);
    for (int b = 0; b < blocks; ++b, x += kBlock, out += stride)
      round_block(x, V::splat(inverses[b]), __builtin_bit_cast(std::int32_t, steps[b]), *out);
  }

  /// Computes `start` for int32 sums. With int16 sums only signed weights, which need none, are
  /// multiplied by such a block.
  KBIT_INLINE static void round_block(const float* x, F inverse, std::int32_t scale,
                                      QuantizedBlock& out) {
    const auto [first, second] = round_values(x, inverse, out.values);
    // Each half's total fits 16 bits, so both are summed at once.
    const F totals = V::as_float(int_sum_across(V::add(first, V::shift_left(second, 16))));
    const auto both = __builtin_bit_cast(std::int32_t, V::first(totals));
    const auto low = static_cast<std::int16_t>(both);
    const std::int32_t high = (both - low) >> 16;
    out.start[0] = -V::kZeroPoint * (low + high);
    out.start[1] = -V::kZeroPoint * high;
    out.scale[0] = out.scale[1] = scale;
  }

  template <int Distance = kLanes / 2>
  KBIT_INLINE static I int_sum_across(I x) {
    x = V::add(x, V::as_ints(V::template swap<Distance>(V::as_float(x))));
    if constexpr (Distance > 1) x = int_sum_across<Distance / 2>(x);
    return x;
  }

  // An int16 accumulator collects 16 products: those of the first or the last four of every eight
  // values in half a block. Each such group gets its own step, chosen so that its magnitudes add up
  // to less than 512. The true sum then fits (64 · 511 < 2¹⁵), however often it wraps on the way. A
  // step is an integer multiple of the token's scale, so the instruction that widens the sum
  // applies it.

  /// Gives each lane the total of its group, which has four of every eight lanes.
  KBIT_INLINE static F group_sums(F x) {
    if constexpr (kLanes == 16) x = x + V::template swap<8>(x);
    return M::template sum_across<4>(x);
  }

  /// The smallest valid step of each of the two groups in half a block, in that group's lanes.
  KBIT_INLINE static F group_steps(const float* x) {
    F top = V::abs(V::load(x));
    F sum = top;
    for (int i = kLanes; i < kHalf; i += kLanes) {
      top = V::max(top, V::abs(V::load(x + i)));
      sum = sum + V::abs(V::load(x + i));
    }
    if constexpr (kLanes == 16) top = V::max(top, V::template swap<8>(top));
    // Int16Operand can add a half to each of the 16.
    return V::max(M::template max_across<4>(top) * V::splat(1.0F / 127),
                  group_sums(sum) * V::splat(1.0F / (511 - 8)));
  }

  /// Quantizes for int16 sums, and returns the token's scale.
  template <class Block>
  static float quantize_for_int16_sums(const float* x, std::int64_t blocks, Block* out,
                                       std::int64_t stride) {
    // Four groups of int8 weights must fit 32 bits: 4 · 127 · 511 · 8001 < 2³¹.
    constexpr float kMaxMultiple = 8000;
    F top = V::splat(kMinStep * kMaxMultiple);
    for (std::int64_t i = 0; i < 2 * blocks; ++i) {
      // The steps are stored for now where this half's values will go.
      const F steps = group_steps(x + i * kHalf);
      float lanes[kLanes];
      V::store(lanes, steps);
      std::memcpy(out[i / 2 * stride].values + i % 2 * kHalf, lanes, 8 * sizeof(float));
      top = V::max(top, steps);
    }
    const F scale = M::max_across(top) / V::splat(kMaxMultiple);
    const F per_scale = V::splat(1) / scale;

    const auto as_pair = [](const I& groups) {
      std::uint32_t lanes[kLanes];
      V::store_ints(lanes, groups);
      return static_cast<std::int32_t>((lanes[0] & 0xFFFF) | lanes[4] << 16);
    };
    for (std::int64_t b = 0; b < blocks; ++b, out += stride) {
      for (int half = 0; half < 2; ++half, x += kHalf) {
        const auto* waiting = reinterpret_cast<const float*>(out->values + half * kHalf);
        const F steps = V::template look_up<8>(waiting, V::round(M::lane_numbers()));
        const I multiple = V::round(V::fma(steps, per_scale, V::splat(0.51F)));
        I rounded[kHalf / kLanes];
        const F total = V::to_float(round_half(x, per_scale / V::to_float(multiple), rounded));
        store_bytes(rounded, out->values + half * kHalf);
        out->start[half] = as_pair(V::round(group_sums(total) * V::splat(-V::kZeroPoint)));
        out->scale[half] = as_pair(multiple);
      }
    }
    return V::first(scale);
  }

  struct Halves {
    I first;
    I second;
  };

  /// Rounds a block of `x * inverse`, and returns each half's sums lane by lane.
  KBIT_INLINE static Halves round_values(const float* x, F inverse, std::int8_t* out) {
    I rounded[kBlock / kLanes];
    const Halves sums{round_half(x, inverse, rounded),
                      round_half(x + kHalf, inverse, rounded + kHalf / kLanes)};
    store_bytes(rounded, out);
    return sums;
  }

  /// Rounds half a block of `x * inverse`, and returns the sums lane by lane.
  KBIT_INLINE static I round_half(const float* x, F inverse, I* rounded) {
    I total = V::splat_int(0);
    KBIT_UNROLL
    for (int i = 0; i < kHalf / kLanes; ++i) {
      rounded[i] = V::round(V::load(x + i * kLanes) * inverse);
      total = V::add(total, rounded[i]);
    }
    return total;
  }

  template <int Vectors>
  KBIT_INLINE static void store_bytes(const I (&x)[Vectors], std::int8_t* out) {
    if constexpr (Vectors % 4 == 0 &&
                  requires(const I(&four)[4]) { V::store_evens_first(out, four); }) {
      KBIT_UNROLL
      for (int i = 0; i < Vectors; i += 4)
        V::store_evens_first(out + i * kLanes, {x[i], x[i + 1], x[i + 2], x[i + 3]});
    } else {
      for (int i = 0; i < Vectors; ++i) V::store_evens_first(out + i * kLanes, x[i]);
    }
  }
};

}  // namespace kbit::cpu
