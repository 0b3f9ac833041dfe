#include "backend/cpu/calibration/gptq.h"

#include <cmath>
#include <numeric>

#include "base/error.h"

namespace kbit::cpu {
namespace {

/// The columns that are handled one by one between two GEMMs.
constexpr std::int64_t kPanelCols = 128;

}  // namespace

Gptq::Gptq(CpuBackend& backend, Hessian hessian)
    : kernels_(backend.machine().kernels), factor_(std::move(hessian)) {
  const std::int64_t cols = factor_.cols();
  const std::vector<float> damping = damp();
  double trace = 0;
  for (std::int64_t j = 0; j < cols; ++j) trace += factor_.row(j)[j];
  sort_columns(backend.machine());
  for (std::int64_t first = 0; first < cols; first += kPanelCols) {
    const std::int64_t end = std::min(cols, first + kPanelCols);
    factor_panel(backend.machine(), first, end, damping);
    factor_.add_outer_products(backend, {factor_.row(first), factor_.step()}, end - first, end, -1);
  }
  importance_.resize(cols);
  for (std::int64_t j = 0; j < cols; ++j) {
    float* own = factor_.row(j) + j;
    importance_[order_[j]] = *own * *own;
    kernels_.scale_add(own, 1 / *own, nullptr, cols - j, own);
  }
  const float most = std::ranges::max(importance_);
  for (float& value : importance_) value /= most;
  cost_scale_ = most * static_cast<double>(cols) / trace;
}

// Damps the Hessian. A sample shows correlations that other text lacks, and more so the smaller it
// is. A heavier diagonal trusts them less. The median sets its weight, since a few columns dwarf
// all the others.
std::vector<float> Gptq::damp() {
  const std::int64_t cols = factor_.cols();
  std::vector<float> squares(cols);
  for (std::int64_t j = 0; j < cols; ++j) squares[j] = factor_.row(j)[j];
  const double mean = std::reduce(squares.begin(), squares.end(), 0.0) / static_cast<double>(cols);
  if (!std::isfinite(mean)) {
    throw error("the model's activations on the calibration data are not finite")
        .cure("check the checkpoint for infinite or NaN weights, and load it with --dtype auto");
  }
  std::vector<float> damping = squares;
  std::ranges::nth_element(squares, squares.begin() + cols / 2);
  const auto tokens = static_cast<float>(std::max<std::int64_t>(1, factor_.tokens()));
  const float typical = mean > 0 ? std::max(squares[cols / 2], static_cast<float>(mean * 1e-6)) : 1;
  for (std::int64_t j = 0; j < cols; ++j) {
    damping[j] = 0.01F * damping[j] + (0.6F + 16 / tokens) * typical;
    factor_.row(j)[j] += damping[j];
  }
  return damping;
}

void Gptq::sort_columns(Machine& machine) {
  constexpr std::int64_t kBand = 64;
  const std::int64_t cols = factor_.cols();
  order_.resize(cols);
  std::iota(order_.begin(), order_.end(), 0);
  std::ranges::stable_sort(order_, {}, [&](std::int64_t j) { return factor_.row(j)[j]; });

  machine.pool.run(divide_up(cols, kBand), [&](std::int64_t band, int) {
    const std::int64_t top = band * kBand;
    for_each_in_tiles(std::min(kBand, cols - top), cols - top, [&](std::int64_t i, std::int64_t j) {
      if (j > i) factor_.row(top + j)[top + i] = factor_.row(top + i)[top + j];
    });
  });
  // Rows move along the cycles of the permutation, and each has its columns permuted as it moves.
  std::vector<bool> is_placed(cols);
  std::vector<float> displaced(cols);
  for (std::int64_t start = 0; start < cols; ++start) {
    if (is_placed[start]) continue;
    std::copy_n(factor_.row(start), cols, displaced.begin());
    for (std::int64_t i = start; !is_placed[i]; i = order_[i]) {
      const float* from = order_[i] == start ? displaced.data() : factor_.row(order_[i]);
      for (std::int64_t j = i; j < cols; ++j) factor_.row(i)[j] = from[order_[j]];
      is_placed[i] = true;
    }
  }
}

// The Cholesky factorization of the rows from `first` to `end`.
void Gptq::factor_panel(Machine& machine, std::int64_t first, std::int64_t end,
                        std::span<const float> damping) {
  constexpr std::int64_t kRun = 256;
  const auto subtract_earlier_rows = [&](std::int64_t j, std::int64_t col, std::int64_t count) {
    float* own = factor_.row(j) + col;
    for (std::int64_t k = first; k < j; ++k)
      kernels_.scale_add(factor_.row(k) + col, -factor_.row(k)[j], own, count, own);
    return own;
  };
  for (std::int64_t j = first; j < end; ++j) {
    float* own = subtract_earlier_rows(j, j, end - j);
    // Only rounding can take a pivot below the damping.
    *own = std::max(*own, damping[order_[j]]);
    kernels_.scale_add(own, 1 / std::sqrt(*own), nullptr, end - j, own);
  }
  machine.pool.run(divide_up(factor_.cols() - end, kRun), [&](std::int64_t run, int) {
    const std::int64_t col = end + run * kRun;
    const std::int64_t count = std::min(kRun, factor_.cols() - col);
    for (std::int64_t j = first; j < end; ++j) {
      float* own = subtract_earlier_rows(j, col, count);
      kernels_.scale_add(own, 1 / factor_.row(j)[j], nullptr, count, own);
    }
  });
}

void Gptq::compensate(std::span<float> rows, const Rounding& round) const {
  const std::int64_t cols = factor_.cols();
  const std::int64_t count = std::ssize(rows) / cols;
  const std::int64_t step = padded_stride(count);
  std::vector<std::int64_t> places(cols);
  for (std::int64_t j = 0; j < cols; ++j) places[order_[j]] = j * step;
  // Both are [column in order][row]. A column of `errors` holds its weights until it is rounded.
  std::vector<float> errors(cols * step);
  for_each_in_tiles(count, cols, [&](std::int64_t row, std::int64_t col) {
    errors[places[col] + row] = rows[row * cols + col];
  });
  std::vector<float> targets = errors;
  std::vector<float> rounded(count);

  for (std::int64_t end = cols; end > 0; end -= kPanelCols) {
    const std::int64_t first = std::max<std::int64_t>(0, end - kPanelCols);
    if (end < cols) {
      kernels_.float_gemm({.a = {factor_.row(first) + end, factor_.step()},
                           .b = {&errors[end * step], step},
                           .c = &targets[first * step],
                           .c_row_step = step,
                           .rows = end - first,
                           .cols = count,
                           .depth = cols - end,
                           .adds = true});
    }
    for (std::int64_t j = end - 1; j >= first; --j) {
      float* target = &targets[j * step];
      for (std::int64_t k = j + 1; k < end; ++k)
        kernels_.scale_add(&errors[k * step], factor_.row(j)[k], target, count, target);
      round(order_[j], std::span(target, count), rounded.data());
      kernels_.scale_add(rounded.data(), -1, &errors[j * step], count, &errors[j * step]);
    }
  }
  for_each_in_tiles(count, cols, [&](std::int64_t row, std::int64_t col) {
    rows[row * cols + col] = targets[places[col] + row];
  });
}

}  // namespace kbit::cpu
