// The last step of an integer matmul, which applies the shared scales and adds the outliers:
//
//   out[t][n] = row scale[n] · (scale[t] · out[t][n] + Σ x[t][k] · W[n][k]),   k an outlier of t
//
// The outliers' columns of W are dequantized to float32, as in LLM.int8 (Dettmers et al., 2022).
#pragma once

#include "backend/cpu/kernels/matmul/integer_blocks.h"

namespace kbit::cpu {

/// Finishes `Panels` panels of a matmul, which start at `first` and lie `spacing` panels apart.
template <class V, class Format, int Panels>
class OutlierPass {
 public:
  OutlierPass(const MatmulArgs& args, int first, int spacing)
      : p_(args),
        format_(*args.matrix),
        first_(first),
        spacing_(spacing),
        gap_(args.matrix->blocks * block_bytes(format_) * spacing),
        weights_(args.matrix->data +
                 (args.first_panel + first) * args.matrix->blocks * block_bytes(format_)) {}

  [[gnu::noinline]] void after_gemv() const {
    for (int token = 0; token < p_.tokens; ++token) {
      complete(token,
               [&](unsigned column, const auto& add) KBIT_LAMBDA { dequantize(column, add); });
    }
  }

  /// Most outliers are in the same few columns, so the first columns met are cached dequantized.
  [[gnu::noinline]] void after_gemm() const {
    constexpr int kMaxKept = 56;
    constexpr unsigned kPlaces = 512;
    constexpr int kTokensAhead = 3;
    struct Place {
      unsigned column;
      /// The column's number in the cache, from 1, or 0 if the place is free.
      int number;
    };
    Place places[kPlaces] = {};
    F kept[kMaxKept][kVectors];
    int count = 0;
    for (int token = 0; token < p_.tokens; ++token) {
      if (token + kTokensAhead < p_.tokens) {
        const QuantizedToken& later = p_.input->tokens[p_.first_token + token + kTokensAhead];
        for (int i = 0; i < later.outlier_count; i += kLine / sizeof(Outlier))
          __builtin_prefetch(later.outliers + i);
      }
      complete(token, [&](unsigned column, const auto& add) KBIT_LAMBDA {
        Place& place = places[column % kPlaces];
        if (count < kMaxKept && place.number == 0) {
          dequantize(column,
                     [&](int i, const F& weights) KBIT_LAMBDA { kept[count][i] = weights; });
          place = {column, ++count};
        }
        if (place.column != column || place.number == 0) return dequantize(column, add);
        KBIT_UNROLL
        for (int i = 0; i < kVectors; ++i) add(i, kept[place.number - 1][i]);
      });
    }
  }

 private:
  using F = typename V::F;
  static constexpr int kRows = 2 * V::kLanes;
  static constexpr int kVectors = 2 * Panels;

  /// Calls `visit(i, weights)` for each vector of a column.
  template <class Visitor>
  KBIT_INLINE void dequantize(unsigned column, const Visitor& visit) const {
    const std::byte* block = weights_ + column / kBlock * block_bytes(format_);
    KBIT_UNROLL
    for (int i = 0; i < kVectors; ++i)
      visit(i, format_.column(block + i / 2 * gap_, static_cast<int>(column % kBlock), i % 2));
  }

  /// `read` has the signature and the effect of `dequantize`.
  template <class Read>
  KBIT_INLINE void complete(int token, const Read& read) const {
    const QuantizedToken info = p_.input->tokens[p_.first_token + token];
    const float unit = p_.matrix->scale_unit;
    float* const out = p_.out + (std::int64_t{token} * p_.panels + first_) * kRows;
    const auto each = [spacing = spacing_](const auto& visit) KBIT_LAMBDA {
      KBIT_UNROLL
      for (int i = 0; i < kVectors; ++i) visit(i, i / 2 * spacing * kRows + i % 2 * V::kLanes);
    };

    F sums[kVectors];
    const F scale = V::splat(info.scale * p_.matrix->table_step * unit);
    each([&](int i, int at) KBIT_LAMBDA { sums[i] = V::load(out + at) * scale; });
    for (int n = 0; n < info.outlier_count; ++n) {
      const F value = V::splat(info.outliers[n].value * unit);
      read(static_cast<unsigned>(info.outliers[n].column),
           [&](int i, const F& weights) KBIT_LAMBDA { sums[i] = V::fma(weights, value, sums[i]); });
    }
    if (p_.matrix->row_scales != nullptr) {
      const float* factors = p_.matrix->row_scales + (p_.first_panel + first_) * kRows;
      each([&](int i, int at) KBIT_LAMBDA { sums[i] = sums[i] * V::load(factors + at); });
    }
    each([&](int i, int at) KBIT_LAMBDA { V::store(out + at, sums[i]); });
  }

  const MatmulArgs& p_;
  const Format format_;
  const int first_;
  const int spacing_;
  const size_t gap_;
  const std::byte* const weights_;
};

}  // namespace kbit::cpu
