// One token of a depthwise causal convolution, and one of the linear recurrence of gated DeltaNet
// (Yang et al., 2024) and Mamba-2 (Dao and Gu, 2024):
//
//   S = decay · S + k · uᵀ,   u = β · (v - decay · Sᵀk) or β · v,   y = Sᵀq + skip · v
//
// The columns of S[key_dim][value_dim] are independent. So a head's state is stored as panels of
// `Kernels::scan_columns` columns, each [key_dim][columns], and a panel stays in the L1 cache while
// tokens pass over it. One pass over a panel updates it, and reads it with both this token's query
// and the next token's key. This is the recurrent form, whose bits cannot depend on where a
// sequence is cut. It takes four multiply-adds for each entry, no more than the chunked form.
#pragma once

#include "backend/cpu/kernels/vector_math.h"

namespace kbit::cpu {

template <class V>
struct RecurrentKernels {
  using F = typename V::F;
  using M = Math<V>;
  static constexpr int kLanes = V::kLanes;
  /// Sixteen lanes come with 32 registers.
  static constexpr int kVectors = kLanes / 4;
  static constexpr int kColumns = kVectors * kLanes;

  static void convolve(const ConvRow& conv_row) {
    const ConvRow row = conv_row;
    std::int64_t i = 0;
    for (; i + kColumns <= row.channels; i += kColumns) convolve_vectors<kVectors>(row, i, kLanes);
    for (; i < row.channels; i += kLanes) convolve_vectors<1>(row, i, row.channels - i);
  }

  static void scan(const ScanStep& step) {
    const bool reads_next = step.next_key != nullptr;
    if (step.columns == kColumns) {
      if (reads_next) return update<kVectors, true>(step, 0, kLanes);
      return update<kVectors, false>(step, 0, kLanes);
    }
    for (int first = 0; first < step.columns; first += kLanes) {
      if (reads_next) {
        update<1, true>(step, first, step.columns - first);
      } else {
        update<1, false>(step, first, step.columns - first);
      }
    }
  }

  static void recall(const float* panel, const float* key, int key_dim, int columns, float* out) {
    if (columns == kColumns) return read<kVectors>(panel, key, key_dim, columns, kLanes, out);
    for (int first = 0; first < columns; first += kLanes)
      read<1>(panel + first, key, key_dim, columns, columns - first, out + first);
  }

 private:
  template <int Vectors, class Visitor>
  KBIT_INLINE static void each(const Visitor& visit) {
    KBIT_UNROLL
    for (int v = 0; v < Vectors; ++v) visit(v, v * kLanes);
  }

  /// In these three, each vector has `count` values, or is whole if that is more.
  template <int Vectors>
  KBIT_INLINE static void convolve_vectors(const ConvRow& row, std::int64_t first,
                                           std::int64_t count) {
    F sums[Vectors];
    each<Vectors>([&](int v, int at) KBIT_LAMBDA {
      sums[v] = row.bias != nullptr ? M::load_some(row.bias + first + at, count) : V::splat(0);
    });
    for (int tap = 0; tap < row.taps; ++tap) {
      const float* input = row.inputs[tap];
      if (input == nullptr) continue;
      const float* weight = row.weight + tap * row.channels + first;
      each<Vectors>([&](int v, int at) KBIT_LAMBDA {
        sums[v] = V::fma(M::load_some(input + first + at, count), M::load_some(weight + at, count),
                         sums[v]);
      });
    }
    if (row.silu)
      each<Vectors>([&](int v, int)
                        KBIT_LAMBDA { sums[v] = M::activate(Activation::silu, sums[v]); });
    each<Vectors>([&](int v, int at)
                      KBIT_LAMBDA { M::store_some(row.out + first + at, count, sums[v]); });
  }

  template <int Vectors>
  KBIT_INLINE static void read(const float* panel, const float* key, int key_dim, int columns,
                               int count, float* out) {
    F sums[Vectors];
    each<Vectors>([&](int v, int) KBIT_LAMBDA { sums[v] = V::splat(0); });
    for (int i = 0; i < key_dim; ++i, panel += columns) {
      each<Vectors>([&](int v, int at) KBIT_LAMBDA {
        sums[v] = V::fma(V::splat(key[i]), M::load_some(panel + at, count), sums[v]);
      });
    }
    each<Vectors>([&](int v, int at) KBIT_LAMBDA { M::store_some(out + at, count, sums[v]); });
  }

  template <int Vectors, bool ReadsNext>
  KBIT_INLINE static void update(const ScanStep& scan_step, int first, int count) {
    const ScanStep step = scan_step;
    const F decay = V::splat(step.decay);
    F writes[Vectors];
    F outputs[Vectors];
    F recalled[Vectors];
    each<Vectors>([&](int v, int at) KBIT_LAMBDA {
      F error = M::load_some(step.value + first + at, count);
      outputs[v] = error * V::splat(step.skip);
      if (step.recalled != nullptr)
        error = error - decay * M::load_some(step.recalled + first + at, count);
      writes[v] = error * V::splat(step.beta);
      recalled[v] = V::splat(0);
    });
    const float* from = step.from + first;
    float* to = step.to + first;
    for (int i = 0; i < step.key_dim; ++i, from += step.columns, to += step.columns) {
      const F key = V::splat(step.key[i]);
      const F query = V::splat(step.query[i]);
      const F next_key = V::splat(ReadsNext ? step.next_key[i] : 0);
      each<Vectors>([&](int v, int at) KBIT_LAMBDA {
        const F state = V::fma(key, writes[v], decay * M::load_some(from + at, count));
        M::store_some(to + at, count, state);
        outputs[v] = V::fma(query, state, outputs[v]);
        if constexpr (ReadsNext) recalled[v] = V::fma(next_key, state, recalled[v]);
      });
    }
    each<Vectors>([&](int v, int at) KBIT_LAMBDA {
      M::store_some(step.out + first + at, count, outputs[v]);
      if constexpr (ReadsNext) M::store_some(step.recalled + first + at, count, recalled[v]);
    });
  }
};

}  // namespace kbit::cpu
