// The grids that kbit's quantizers round to, eight weights at a time. A grid is the set of values
// that a code can stand for, in units of its block's scale. Each class has these members:
//
//   nearest(x)          the value that is nearest to x
//   nearest(x, offset)  the same, with each threshold moved by `offset` steps (stochastic rounding)
//   absmax_scale(r)     the least positive scale that clips no weight in the range r
//   kReach              the largest magnitude on the grid
//   kSearch, kFit       the multiples of the absmax scale that scale search and fitting try
//   is_mirrored()       whether scale search tries their negatives too
#pragma once

#include <algorithm>
#include <array>
#include <span>

#include "base/lanes.h"
#include "quant/code_book.h"
#include "quant/four_bit.h"

namespace kbit::quant {

/// The least and the greatest of some weights and zero. Both are NaN if a weight is not finite.
struct WeightRange {
  float low;
  float high;
};

/// `Count` multiples of the absmax scale, in even steps.
template <size_t Count>
constexpr std::array<float, Count> evenly_spaced(float first, float step) {
  std::array<float, Count> values{};
  for (size_t i = 0; i < Count; ++i) values[i] = first + step * static_cast<float>(i);
  return values;
}

/// A code book in ascending order, for a binary search in every lane.
class RankedBook {
 public:
  static constexpr float kReach = 1;
  /// More trials lower the squared error, but not a model's KL.
  static constexpr auto kSearch = evenly_spaced<7>(0.9F, 0.04F);
  static constexpr std::array kFit{1.0F};

  explicit RankedBook(const CodeBook& book) {
    for (int level = 0; level < 4; ++level) {
      for (int i = 0; i < 1 << level; ++i)
        levels_[level][i] = book.thresholds[((2 * i + 1) << (3 - level)) - 1];
    }
    for (int i = 0; i < 16; ++i) values_[i] = book.values[book.ranked[i]];
  }

  bool is_mirrored() const { return values_[1] != -values_[14]; }
  static float absmax_scale(WeightRange range) { return std::max(range.high, -range.low); }

  lanes::Ints rank_of(lanes::Floats x) const {
    lanes::Ints rank = -(x > levels_[0][0]);
    for (int level = 1; level < 4; ++level)
      rank = rank + rank - (x > lanes::look_up(levels_[level], rank));
    return rank;
  }

  lanes::Ints rank_of(lanes::Floats x, lanes::Floats offset) const {
    const lanes::Ints rank = rank_of(x);
    const lanes::Floats own = value_of(rank);
    const auto is_above = x > own;
    const lanes::Ints other = is_above ? rank - (rank < 15) : rank + (rank > 0);
    const lanes::Floats progress = (x - own) / (value_of(other) - own);
    return progress + (is_above ? offset : -offset) > 0.5F ? other : rank;
  }

  lanes::Floats nearest(lanes::Floats x) const { return value_of(rank_of(x)); }
  lanes::Floats nearest(lanes::Floats x, lanes::Floats offset) const {
    return value_of(rank_of(x, offset));
  }

 private:
  lanes::Floats value_of(lanes::Ints rank) const { return lanes::look_up(values_, rank); }

  std::array<lanes::Floats, 4> levels_{};
  float values_[16]{};
};

/// The integers from -8 to 7. A code is its value plus 8.
struct Int4Grid {
  static constexpr float kReach = 8;
  static constexpr auto kSearch = evenly_spaced<12>(0.72F, 0.04F);
  /// Other quantizers leave blocks whose largest weight lies one or two codes short of the end.
  static constexpr std::array kFit{1.0F, 1.15F, 1.36F};

  /// Scales stay positive, because vLLM's Marlin kernels for 8-bit activations read them as
  /// unsigned.
  static bool is_mirrored() { return false; }
  static float absmax_scale(WeightRange range) { return std::max(range.high / 7, range.low / -8); }

  static lanes::Floats nearest(lanes::Floats x) {
    return lanes::round(lanes::min(lanes::max(x, lanes::all(-8)), lanes::all(7)));
  }
  static lanes::Floats nearest(lanes::Floats x, lanes::Floats offset) {
    return nearest(x + offset);
  }
  static lanes::Ints nearest_code(lanes::Floats x) {
    return __builtin_convertvector(nearest(x), lanes::Ints) + 8;
  }
};

/// OCP's E4M3: a sign, four bits of exponent and three of fraction. Its step is 2^(e − 3) between
/// 2^e and 2^(e + 1), and 2⁻⁹ below 2⁻⁶.
struct E4m3Grid {
  static constexpr float kReach = 448;
  static constexpr float kLeastNormal = 0x1p-6F;
  /// These put the largest weight on each value of the top octave. The grid repeats below that.
  static constexpr std::array kSearch{1.0F,       14.0F / 13, 14.0F / 12, 14.0F / 11,
                                      14.0F / 10, 14.0F / 9,  14.0F / 8,  14.0F / 7.5F};
  static constexpr auto kFit = kSearch;

  static bool is_mirrored() { return false; }
  static float absmax_scale(WeightRange range) { return std::max(range.high, -range.low) / kReach; }

  static lanes::Floats nearest(lanes::Floats x, lanes::Floats offset = lanes::Floats{}) {
    x = lanes::min(lanes::max(x, lanes::all(-kReach)), lanes::all(kReach));
    const lanes::Floats size = lanes::max(lanes::abs(x), lanes::all(kLeastNormal));
    // The step and its inverse are powers of two, so only their exponent bits are set.
    const lanes::Ints step = (lanes::Ints(size) & 0x7F800000) - (3 << 23);
    return lanes::round(x * lanes::Floats((254 << 23) - step) + offset) * lanes::Floats(step);
  }
  static lanes::Ints nearest_code(lanes::Floats x) {
    const lanes::Floats size = lanes::min(lanes::abs(x), lanes::all(kReach));
    const auto bits = lanes::Ints(size);
    const lanes::Ints normal = (bits + (0x7FFFF - (120 << 23)) + (bits >> 20 & 1)) >> 20;
    // Adding 2¹⁴ leaves exactly the bits of a subnormal, rounded by the hardware.
    const lanes::Ints subnormal = lanes::Ints(size + 0x1p14F) & 15;
    return (size < kLeastNormal ? subnormal : normal) | (lanes::Ints(x) >> 24 & 0x80);
  }
};

/// Calls `body(grid)` with the grid of NF4, FP4, W4A16 or FP8, compiled for the CPU's vectors.
template <class Body>
void with_grid(Storage storage, const Body& body) {
  if (storage == Storage::w4a16) return lanes::run([&] { body(Int4Grid()); });
  if (storage == Storage::fp8) return lanes::run([&] { body(E4m3Grid()); });
  lanes::run([&] { body(RankedBook(code_book(storage))); });
}

/// Zeros stand for the values past the end.
inline lanes::Floats load_from(std::span<const float> values, size_t first) {
  if (first + lanes::kCount <= values.size()) return lanes::load(&values[first]);
  lanes::Floats some{};
  for (size_t i = first; i < values.size(); ++i) some[i - first] = values[i];
  return some;
}

/// Zero for a scale that is zero or NaN.
inline lanes::Floats inverse_of(lanes::Floats scales) {
  return lanes::abs(scales) > kMinScale ? 1 / scales : lanes::Floats{};
}

inline WeightRange range_of(std::span<const float> weights) {
  lanes::Floats low{};
  lanes::Floats high{};
  lanes::Floats nan_unless_finite{};
  for (size_t i = 0; i < weights.size(); i += lanes::kCount) {
    const lanes::Floats x = load_from(weights, i);
    low = lanes::min(x, low);
    high = lanes::max(x, high);
    nan_unless_finite += 0 * x;
  }
  const float nan_or_zero = lanes::sum(nan_unless_finite);
  const auto largest = [](lanes::Floats x) {
    x = lanes::max(x, __builtin_shufflevector(x, x, 4, 5, 6, 7, 0, 1, 2, 3));
    x = lanes::max(x, __builtin_shufflevector(x, x, 2, 3, 0, 1, 6, 7, 4, 5));
    return std::max(x[0], x[1]);
  };
  return {nan_or_zero - largest(-low), nan_or_zero + largest(high)};
}

/// Rounds the eight weights from `first` on, after multiplying them by `inverse`. `dither` is
/// empty, or has an offset for each weight.
template <class Grid>
lanes::Floats round_on(const Grid& grid, std::span<const float> weights, size_t first,
                       lanes::Floats inverse, std::span<const float> dither) {
  const lanes::Floats x = load_from(weights, first) * inverse;
  return dither.empty() ? grid.nearest(x) : grid.nearest(x, load_from(dither, first));
}

}  // namespace kbit::quant
