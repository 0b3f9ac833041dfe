// Elementwise kernels on a row of floats: scaled addition, saving activations in 16 bits, and a
// matmul's epilogue with its backward pass:
//
//   out = softcap(activation(gain · y + bias) [· up]) [+ residual]
//
// With `up`, SiLU gives SwiGLU and GELU gives GeGLU (Shazeer, 2020).
#pragma once

#include "backend/cpu/kernels/vector_math.h"

namespace kbit::cpu {

template <class V>
struct Elementwise {
  using F = typename V::F;
  using M = Math<V>;
  static constexpr int kLanes = V::kLanes;

  static void scale_add(const float* x, float factor, const float* other, std::int64_t count,
                        float* y) {
    for (std::int64_t i = 0; i < count; i += kLanes) {
      const std::int64_t left = count - i;
      const F rest = other != nullptr ? M::load_some(other + i, left) : V::splat(0);
      M::store_some(y + i, left, V::fma(M::load_some(x + i, left), V::splat(factor), rest));
    }
  }

  static float dot(const float* a, const float* b, std::int64_t count) {
    F sum = V::splat(0);
    for (std::int64_t i = 0; i < count; i += kLanes)
      sum = V::fma(M::load_some(a + i, count - i), M::load_some(b + i, count - i), sum);
    return V::first(M::sum_across(sum));
  }

  static void apply_epilogue(const Epilogue& e) {
    // Several vectors share the cost of testing the options.
    constexpr int kTogether = 4;
    std::int64_t i = 0;
    for (; i + kTogether * kLanes <= e.count; i += kTogether * kLanes)
      epilogue_vectors<kTogether>(e, i, kLanes);
    for (; i < e.count; i += kLanes) epilogue_vectors<1>(e, i, e.count - i);
  }

  /// Each vector has `count` values, or is whole if that is more.
  template <int Vectors>
  KBIT_INLINE static void epilogue_vectors(const Epilogue& e, std::int64_t first,
                                           std::int64_t count) {
    const auto each = [](const auto& visit) KBIT_LAMBDA {
      KBIT_UNROLL
      for (int v = 0; v < Vectors; ++v) visit(v);
    };
    const auto load = [&](const float* row, int v)
                          KBIT_LAMBDA { return M::load_some(row + first + v * kLanes, count); };
    const auto read = [&](const Projected& part, F(&to)[Vectors]) KBIT_LAMBDA {
      each([&](int v) KBIT_LAMBDA { to[v] = load(part.values, v); });
      if (part.gain != nullptr)
        each([&](int v) KBIT_LAMBDA { to[v] = to[v] * load(part.gain, v); });
      if (part.bias != nullptr)
        each([&](int v) KBIT_LAMBDA { to[v] = to[v] + load(part.bias, v); });
    };
    F y[Vectors];
    read(e.y, y);
    if (const Activation activation = e.activation; activation != Activation::none)
      each([&](int v) KBIT_LAMBDA { y[v] = M::activate(activation, y[v]); });
    if (e.up.values != nullptr) {
      F up[Vectors];
      read(e.up, up);
      each([&](int v) KBIT_LAMBDA { y[v] = y[v] * up[v]; });
    }
    if (e.softcap != 0) each([&](int v) KBIT_LAMBDA { y[v] = M::apply_softcap(y[v], e.softcap); });
    if (e.residual != nullptr) each([&](int v) KBIT_LAMBDA { y[v] = y[v] + load(e.residual, v); });
    float* out = e.out + first;
    if (e.bypasses_caches && count >= kLanes) {
      each([&](int v) KBIT_LAMBDA { M::store_streaming(out + v * kLanes, y[v]); });
    } else {
      each([&](int v) KBIT_LAMBDA { M::store_some(out + v * kLanes, count, y[v]); });
    }
  }

  static void epilogue_backward(const Epilogue& epilogue, float* dy, float* d_up) {
    const Epilogue e = epilogue;
    const F one = V::splat(1);
    for (std::int64_t i = 0; i < e.count; i += kLanes) {
      const std::int64_t left = e.count - i;
      const F x = M::load_some(e.y.values + i, left);
      const F up = e.up.values != nullptr ? M::load_some(e.up.values + i, left) : one;
      F gate = x;
      F slope = one;
      if (e.activation == Activation::relu2) {
        gate = M::activate(Activation::relu2, x);
        slope = V::max(V::splat(0), x + x);
      } else if (e.activation == Activation::sigmoid) {
        gate = M::activate(Activation::sigmoid, x);
        slope = gate * (one - gate);
      } else if (e.activation != Activation::none) {
        const bool is_silu = e.activation == Activation::silu;
        const F u = is_silu ? x : x * V::fma(x * x, V::splat(kGeluCubic), V::splat(kGeluLinear));
        const F du = is_silu ? one : V::fma(x * x, V::splat(3 * kGeluCubic), V::splat(kGeluLinear));
        const F sigmoid = one / (one + M::exp(V::splat(0) - u));
        gate = x * sigmoid;
        slope = V::fma(gate * (one - sigmoid), du, sigmoid);
      }
      F d = M::load_some(e.out + i, left);
      if (e.softcap != 0)
        d = d * M::softcap_derivative(M::apply_softcap(gate * up, e.softcap), e.softcap);
      M::store_some(dy + i, left, d * up * slope);
      if (e.up.values != nullptr) M::store_some(d_up + i, left, d * gate);
    }
  }

  /// Two vectors of bfloat16 are stored in the high and low halves of one vector's lanes.
  static void compress(const float* x, std::int64_t count, DType dtype, std::byte* out) {
    if (dtype == DType::float16) {
      for (std::int64_t i = 0; i < count; i += 2 * kLanes) {
        Float16 halves[2 * kLanes];
        for (int j = 0; j < 2 * kLanes; j += kLanes)
          V::store(halves + j,
                   V::min(V::splat(65504), V::max(V::splat(-65504), V::load(x + i + j))));
        M::store_streaming(out + 2 * i, V::as_float(V::load_ints(halves)));
      }
      return;
    }
    for (std::int64_t i = 0; i < count; i += 2 * kLanes) {
      const auto high = V::as_ints(M::round_to(DType::bfloat16, V::load(x + i)));
      const auto low = V::as_ints(M::round_to(DType::bfloat16, V::load(x + i + kLanes)));
      const auto pairs = V::add(high, V::bit_and(V::shift_right(low, 16), V::splat_int(0xFFFF)));
      M::store_streaming(out + 2 * i, V::as_float(pairs));
    }
  }

  static void expand(const std::byte* compressed, std::int64_t count, DType dtype, float* out) {
    if (dtype == DType::float16) {
      for (std::int64_t i = 0; i < count; i += kLanes)
        V::store(out + i, V::load(reinterpret_cast<const Float16*>(compressed) + i));
      return;
    }
    for (std::int64_t i = 0; i < count; i += 2 * kLanes) {
      const auto pairs = V::load_ints(compressed + 2 * i);
      V::store(out + i, V::as_float(V::bit_and(pairs, V::splat_int(-0x10000))));
      V::store(out + i + kLanes, V::as_float(V::shift_left(pairs, 16)));
    }
  }
};

}  // namespace kbit::cpu
