#include "quant/scale_search.h"

#include <algorithm>
#include <array>

#include "base/arithmetic.h"
#include "base/lanes.h"
#include "quant/four_bit.h"

namespace kbit::quant {
namespace {

using lanes::Floats;

/// A code book in ascending order, for a binary search in every lane.
class RankedBook {
 public:
  explicit RankedBook(const CodeBook& book) {
    for (int level = 0; level < 4; ++level) {
      for (int i = 0; i < 1 << level; ++i)
        levels_[level][i] = book.thresholds[((2 * i + 1) << (3 - level)) - 1];
    }
    for (int i = 0; i < 16; ++i) values_[i] = book.values[book.ranked[i]];
  }

  bool is_symmetric() const { return values_[1] == -values_[14]; }

  lanes::Ints rank_of(Floats x) const {
    lanes::Ints rank = -(x > levels_[0][0]);
    for (int level = 1; level < 4; ++level)
      rank = rank + rank - (x > lanes::look_up(levels_[level], rank));
    return rank;
  }

  /// With each threshold moved by `offset` times the gap that it lies in.
  lanes::Ints rank_of(Floats x, Floats offset) const {
    const lanes::Ints rank = rank_of(x);
    const Floats own = value_of(rank);
    const auto is_above = x > own;
    const lanes::Ints other = is_above ? rank - (rank < 15) : rank + (rank > 0);
    const Floats progress = (x - own) / (value_of(other) - own);
    return progress + (is_above ? offset : -offset) > 0.5F ? other : rank;
  }

  Floats value_of(lanes::Ints rank) const { return lanes::look_up(values_, rank); }
  Floats nearest(Floats x) const { return value_of(rank_of(x)); }

 private:
  std::array<Floats, 4> levels_{};
  float values_[16]{};
};

Floats inverse_of(Floats scales) {
  return lanes::abs(scales) > kMinScale ? 1 / scales : Floats{};
}

/// Zeros stand for the values past the end.
Floats load_from(std::span<const float> values, size_t first) {
  if (first + lanes::kCount <= values.size()) return lanes::load(&values[first]);
  Floats some{};
  for (size_t i = first; i < values.size(); ++i) some[i - first] = values[i];
  return some;
}

class BlockSearch {
 public:
  BlockSearch(const CodeBook& book, const Importance& importance)
      : ranked_book_(book), importance_(importance) {}

  /// `col` is the column of the block's first weight.
  float best_scale(std::span<const float> block, size_t col) {
    const float peak = load_normalized(block);
    if (!(peak > kMinScale)) return peak;
    weigh(col, block.size());
    Fit best{1, 0};
    const auto consider = [&](float scale) {
      if (const Fit fit = refitted(scale); fit.explained > best.explained) best = fit;
    };
    for (int i = 0; i < kTrials; ++i) {
      const float scale = kMinFraction + kFractionStep * static_cast<float>(i);
      consider(scale);
      if (!ranked_book_.is_symmetric()) consider(-scale);
    }
    consider(best.scale);
    return best.scale * peak;
  }

  float fitted_scale(std::span<const float> block) {
    const float peak = load_normalized(block);
    if (!(peak > kMinScale)) return peak;
    weigh(0, block.size());
    return refitted(1).scale * peak;
  }

 private:
  struct Fit {
    float scale;
    /// The part of the weighted squares that the codes account for.
    float explained;
  };

  /// Stores the block as fractions of its largest magnitude, and returns that.
  float load_normalized(std::span<const float> block) {
    vectors_ = divide_up(std::ssize(block), lanes::kCount);
    Floats top{};
    Floats nan_unless_finite{};
    for (size_t i = 0; i < vectors_; ++i) {
      values_[i] = load_from(block, i * lanes::kCount);
      top = lanes::max(lanes::abs(values_[i]), top);
      nan_unless_finite += 0 * values_[i];
    }
    float peak = 0;
    for (int lane = 0; lane < lanes::kCount; ++lane) peak = std::max(peak, top[lane]);
    const Floats inverse = inverse_of(lanes::all(peak));
    for (size_t i = 0; i < vectors_; ++i) values_[i] *= inverse;
    return peak + lanes::sum(nan_unless_finite);
  }

  void weigh(size_t col, size_t count) {
    for (size_t i = 0; i < count; ++i) {
      weights_[i / lanes::kCount][i % lanes::kCount] = importance_.of_columns[col];
      if (++col == importance_.of_columns.size()) col = 0;
    }
    for (size_t i = count; i < vectors_ * lanes::kCount; ++i)
      weights_[i / lanes::kCount][i % lanes::kCount] = 0;
    for (size_t i = 0; i < vectors_; ++i)
      weights_[i] *= 1 + importance_.of_size * lanes::abs(values_[i]);
  }

  /// Weighted least squares, for the codes that `scale` gives.
  Fit refitted(float scale) const {
    const float inverse = 1 / scale;
    Floats along{};
    Floats squares{};
    for (size_t i = 0; i < vectors_; ++i) {
      const Floats code = ranked_book_.nearest(values_[i] * inverse);
      const Floats weighted = weights_[i] * code;
      along += weighted * values_[i];
      squares += weighted * code;
    }
    const float fitted = lanes::sum(along) / lanes::sum(squares);
    return {fitted, fitted * lanes::sum(along)};
  }

  // The scales that are tried, as fractions of the largest magnitude. More of them lower the
  // squared error, but not a model's KL.
  static constexpr int kTrials = 7;
  static constexpr float kMinFraction = 0.9F;
  static constexpr float kFractionStep = 0.04F;
  static constexpr size_t kMaxVectors = 4096 / lanes::kCount;

  const RankedBook ranked_book_;
  const Importance importance_;
  size_t vectors_ = 0;
  std::array<Floats, kMaxVectors> values_{};
  std::array<Floats, kMaxVectors> weights_{};
};

}  // namespace

void search_scales(std::span<const float> rows, const Importance& importance, const CodeBook& book,
                   int block_size, float* scales) {
  lanes::run([&] {
    BlockSearch search(book, importance);
    for (size_t first = 0; first < rows.size(); first += block_size) {
      const auto block = rows.subspan(first, std::min<size_t>(block_size, rows.size() - first));
      *scales++ = search.best_scale(block, first % importance.of_columns.size());
    }
  });
}

void fit_scales(std::span<const float> weights, const CodeBook& book, int block_size,
                float* scales) {
  const float one = 1;
  lanes::run([&] {
    BlockSearch search(book, {.of_columns = {&one, 1}});
    for (size_t first = 0; first < weights.size(); first += block_size) {
      const size_t count = std::min<size_t>(block_size, weights.size() - first);
      *scales++ = search.fitted_scale(weights.subspan(first, count));
    }
  });
}

void choose_codes(std::span<const float> weights, const CodeBook& book, int block_size,
                  const float* scales, std::uint8_t* codes, std::span<const float> dither) {
  lanes::run([&] {
    const RankedBook ranked_book(book);
    for (size_t first = 0; first < weights.size(); first += block_size) {
      const Floats inverse = inverse_of(lanes::all(*scales++));
      const size_t end = std::min(weights.size(), first + block_size);
      for (size_t i = first; i < end; i += lanes::kCount) {
        const Floats x = load_from(weights, i) * inverse;
        const lanes::Ints rank =
            dither.empty() ? ranked_book.rank_of(x) : ranked_book.rank_of(x, load_from(dither, i));
        for (size_t lane = 0; lane < lanes::kCount && i + lane < end; lane += 2) {
          *codes++ =
              static_cast<std::uint8_t>(book.ranked[rank[lane]] << 4 | book.ranked[rank[lane + 1]]);
        }
      }
    }
  });
}

void round_to_codes(std::span<const float> values, const CodeBook& book, const float* scales,
                    float* rounded, std::span<const float> dither) {
  lanes::run([&] {
    const RankedBook ranked_book(book);
    for (size_t i = 0; i < values.size(); i += lanes::kCount) {
      const Floats own = load_from({scales, values.size()}, i);
      const Floats x = load_from(values, i) * inverse_of(own);
      const lanes::Ints rank =
          dither.empty() ? ranked_book.rank_of(x) : ranked_book.rank_of(x, load_from(dither, i));
      const Floats result = ranked_book.value_of(rank) * own;
      for (size_t lane = 0; lane < lanes::kCount && i + lane < values.size(); ++lane)
        rounded[i + lane] = result[lane];
    }
  });
}

}  // namespace kbit::quant
