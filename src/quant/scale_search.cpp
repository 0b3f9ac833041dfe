#include "quant/scale_search.h"

#include <algorithm>
#include <vector>

#include "base/arithmetic.h"
#include "quant/grids.h"

namespace kbit::quant {
namespace {

using lanes::Floats;

template <class Grid>
class BlockSearch {
 public:
  BlockSearch(const Grid& grid, const Importance& importance, int block_size)
      : grid_(grid),
        importance_(importance),
        values_(round_up(block_size, lanes::kCount)),
        weights_(values_.size()) {}

  /// `col` is the column of the block's first weight.
  float best_scale(std::span<const float> block, size_t col) {
    const float unit = load_normalized(block);
    if (!(unit > kMinScale)) return unit;
    weigh(col, block.size());
    Fit best{1, 0};
    for (const float scale : Grid::kSearch) {
      consider(scale, best);
      if (grid_.is_mirrored()) consider(-scale, best);
    }
    consider(best.scale, best);
    return best.scale * unit;
  }

  float fitted_scale(std::span<const float> block) {
    const float unit = load_normalized(block);
    if (!(unit > kMinScale)) return unit;
    weigh(0, block.size());
    Fit best{1, 0};
    for (const float scale : Grid::kFit) consider(scale, best);
    return best.scale * unit;
  }

 private:
  struct Fit {
    float scale;
    /// The part of the weighted squares that the codes account for.
    float explained;
  };

  /// Stores the block in units of its absmax scale, and returns that.
  float load_normalized(std::span<const float> block) {
    size_ = round_up(std::ssize(block), lanes::kCount);
    const float unit = grid_.absmax_scale(range_of(block));
    const Floats inverse = inverse_of(lanes::all(unit));
    for (size_t i = 0; i < size_; i += lanes::kCount)
      lanes::store(load_from(block, i) * inverse, &values_[i]);
    return unit;
  }

  void weigh(size_t col, size_t count) {
    for (size_t i = 0; i < count; ++i) {
      weights_[i] = importance_.of_columns[col];
      if (++col == importance_.of_columns.size()) col = 0;
    }
    for (size_t i = count; i < size_; ++i) weights_[i] = 0;
    const float of_size = importance_.of_size / Grid::kReach;
    for (size_t i = 0; i < size_; i += lanes::kCount) {
      const Floats factor = 1 + of_size * lanes::abs(lanes::load(&values_[i]));
      lanes::store(lanes::load(&weights_[i]) * factor, &weights_[i]);
    }
  }

  /// Refits `scale` to the codes that it gives, by weighted least squares, and keeps the better
  /// fit.
  void consider(float scale, Fit& best) const {
    const float inverse = 1 / scale;
    Floats along{};
    Floats squares{};
    for (size_t i = 0; i < size_; i += lanes::kCount) {
      const Floats values = lanes::load(&values_[i]);
      const Floats code = grid_.nearest(values * inverse);
      const Floats weighted = lanes::load(&weights_[i]) * code;
      along += weighted * values;
      squares += weighted * code;
    }
    const float fitted = lanes::sum(along) / lanes::sum(squares);
    const float explained = fitted * lanes::sum(along);
    if (explained > best.explained) best = {fitted, explained};
  }

  const Grid grid_;
  const Importance importance_;
  /// The block's size, in whole vectors.
  size_t size_ = 0;
  std::vector<float> values_;
  std::vector<float> weights_;
};

}  // namespace

void search_scales(std::span<const float> rows, const Importance& importance, Storage storage,
                   int block_size, float* scales) {
  with_grid(storage, [&](const auto& grid) {
    BlockSearch search(grid, importance, block_size);
    for (size_t first = 0; first < rows.size(); first += block_size) {
      const auto block = rows.subspan(first, std::min<size_t>(block_size, rows.size() - first));
      *scales++ = search.best_scale(block, first % importance.of_columns.size());
    }
  });
}

void fit_scales(std::span<const float> weights, Storage storage, int block_size, float* scales) {
  const float one = 1;
  with_grid(storage, [&](const auto& grid) {
    BlockSearch search(grid, Importance{.of_columns = {&one, 1}}, block_size);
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

void round_to_codes(std::span<const float> values, Storage storage, const float* scales,
                    float* rounded, std::span<const float> dither) {
  with_grid(storage, [&](const auto& grid) {
    for (size_t i = 0; i < values.size(); i += lanes::kCount) {
      const Floats own = load_from({scales, values.size()}, i);
      const Floats result = round_on(grid, values, i, inverse_of(own), dither) * own;
      for (size_t lane = 0; lane < lanes::kCount && i + lane < values.size(); ++lane)
        rounded[i + lane] = result[lane];
    }
  });
}

}  // namespace kbit::quant
