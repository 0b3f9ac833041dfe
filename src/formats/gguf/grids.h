// Chooses the scale and offset of each group of weights, for GGUF's quantized types. Each SIMD lane
// works on its own group, so nothing is summed across lanes.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>

#include "base/lanes.h"
#include "formats/gguf/types.h"

namespace kbit::gguf {

using lanes::Floats;

/// A uniform quantization grid: code c dequantizes to `step * c + offset`.
struct Grid {
  Floats step{};
  Floats offset{};
};

/// Eight groups of `Size` values, for codes from `Lowest` to `Highest`. Codes that start at 0 have
/// an offset, which is never above 0.
template <int Size, int Lowest, int Highest>
class Groups {
 public:
  /// `importance` weighs the values' squared errors. It may be null.
  Groups(const float* values, const float* importance) {
    Floats squares{};
    for (int i = 0; i < Size; ++i) {
      const Floats x = gather_lanes(values, i);
      values_[i] = x;
      min_ = lanes::min(x, min_);
      max_ = lanes::max(x, max_);
      squares += x * x;
    }
    Floats typical{};
    for (int lane = 0; lane < lanes::kCount; ++lane)
      typical[lane] = std::sqrt(squares[lane] / Size);
    // Without calibration, large weights get more importance, since they matter more to a model.
    for (int i = 0; i < Size; ++i)
      weights_[i] =
          importance != nullptr ? gather_lanes(importance, i) : typical + lanes::abs(values_[i]);
  }

  /// Returns the grid that just covers the group's extreme values.
  Grid absmax_grid() const {
    if (Lowest == 0) return {(max_ - min_) / lanes::all(Highest), min_};
    return {(max_ > -min_ ? max_ : min_) / lanes::all(Lowest)};
  }

  /// Tries grids a little finer and coarser than that, and refits each by least squares.
  Grid search_grid() const {
    constexpr float kReach = Lowest == 0 ? Highest : -Lowest;
    const Grid plain = absmax_grid();
    Fit best{plain};
    const auto consider = [&](const Grid& grid) {
      const Fit fit = refit(grid);
      const auto is_better = fit.explained > best.explained;
      best = {{is_better ? fit.grid.step : best.grid.step,
               is_better ? fit.grid.offset : best.grid.offset},
              is_better ? fit.explained : best.explained};
    };
    for (int quarters = -4; quarters <= 4; ++quarters)
      consider({plain.step * (kReach / (kReach + 0.25F * quarters)), plain.offset});
    for (int round = 0; round < (Lowest == 0 ? 2 : 1); ++round) consider(Grid(best.grid));
    return best.grid;
  }

  /// Returns the weighted sum of squared quantization errors.
  Floats error(const Grid& grid) const {
    const Floats inverse = inverse_step(grid);
    Floats sum{};
    for (int i = 0; i < Size; ++i) {
      const Floats x = values_[i];
      const Floats residual = grid.step * code(x, grid, inverse) + grid.offset - x;
      sum += weights_[i] * residual * residual;
    }
    return sum;
  }

  /// Quantizes the targets, and writes their codes and dequantized values in input order.
  void round_to(const Grid& grid, const Calibration& calibration, std::int8_t* codes,
                float* dequantized) const {
    for (int lane = 0; lane < lanes::kCount && calibration.grids != nullptr; ++lane) {
      std::fill_n(calibration.grids + lane * Size / kGroupGridValues, Size / kGroupGridValues,
                  GroupGrid{grid.step[lane], grid.offset[lane], Lowest, Highest});
    }
    const Floats inverse = inverse_step(grid);
    for (int i = 0; i < Size; ++i) {
      const Floats target =
          calibration.targets != nullptr ? gather_lanes(calibration.targets, i) : values_[i];
      const Floats chosen = code(target, grid, inverse);
      const Floats value = grid.step * chosen + grid.offset;
      for (int lane = 0; lane < lanes::kCount; ++lane) {
        codes[lane * Size + i] = static_cast<std::int8_t>(chosen[lane]);
        dequantized[lane * Size + i] = value[lane];
      }
    }
  }

 private:
  struct Fit {
    Grid grid;
    /// The part of the values' weighted squares that the grid accounts for.
    Floats explained{};
  };

  /// Returns value number `i` of each group, one per lane.
  static Floats gather_lanes(const float* values, int i) {
    Floats x{};
    for (int lane = 0; lane < lanes::kCount; ++lane) x[lane] = values[lane * Size + i];
    return x;
  }

  static Floats inverse_step(const Grid& grid) { return grid.step != 0 ? 1 / grid.step : Floats{}; }

  static Floats code(Floats x, const Grid& grid, Floats inverse) {
    const Floats place = (Lowest == 0 ? x - grid.offset : x) * inverse;
    return lanes::round(lanes::min(lanes::max(place, lanes::all(Lowest)), lanes::all(Highest)));
  }

  /// Refits the step and offset by weighted least squares, keeping the codes that `grid` gives.
  Fit refit(const Grid& grid) const {
    const Floats inverse = inverse_step(grid);
    Floats w{};
    Floats wx{};
    Floats wc{};
    Floats wcc{};
    Floats wcx{};
    for (int i = 0; i < Size; ++i) {
      const Floats x = values_[i];
      const Floats own = weights_[i];
      const Floats c = code(x, grid, inverse);
      w += own;
      wx += own * x;
      wc += own * c;
      wcc += own * c * c;
      wcx += own * c * x;
    }
    Grid fit{wcx / wcc};
    if (Lowest == 0) {
      const Floats spread = w * wcc - wc * wc;
      const Floats step = (w * wcx - wx * wc) / spread;
      const Floats offset = (wx - step * wc) / w;
      const auto is_usable = (spread > 1e-4F * w * wcc) & (offset <= 0);
      fit = {is_usable ? step : fit.step, is_usable ? offset : fit.offset};
    }
    return {fit, fit.step * wcx + fit.offset * wx};
  }

  std::array<Floats, Size> values_;
  std::array<Floats, Size> weights_;
  /// The range from `min_` to `max_` always includes 0.
  Floats min_{};
  Floats max_{};
};

}  // namespace kbit::gguf
