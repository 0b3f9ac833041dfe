// GPTQ (Frantar et al., 2022): quantizes a matrix one column at a time, each compensating for the
// errors of those before it. With H = Σ x·xᵀ the Hessian of the inputs and e a row's errors, the
// squared error of the row's outputs is e·H·eᵀ. If H = Rᵀ·R with R upper triangular, that is
//
//   Σⱼ (Σₖ Rⱼₖ·eₖ)²   over k ≥ j.
//
// So from the last column to the first, each error can be chosen to cancel its term.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "backend/cpu/calibration/hessian.h"

namespace kbit::cpu {

class Gptq {
 public:
  /// The number of rows that `compensate` is fastest on.
  static constexpr std::int64_t kRows = 128;
  /// Quantizes and dequantizes one column's values.
  using Rounding = std::function<void(std::int64_t col, std::span<const float>, float* rounded)>;

  /// Factors the Hessian in place. Throws if it is not finite.
  Gptq(CpuBackend& backend, Hessian hessian);

  /// What a squared error costs in each column, once the later ones have compensated for it.
  std::span<const float> importance() const { return importance_; }
  /// Makes such costs comparable with the plain squared error, which is their expected sum for
  /// errors that are independent of one another.
  double cost_scale() const { return cost_scale_; }
  /// Changes whole rows so that round-to-nearest gives GPTQ's result. It is thread-safe.
  void compensate(std::span<float> rows, const Rounding& round) const;

 private:
  /// Returns what was added to each column's mean square.
  std::vector<float> damp();
  void sort_columns(Machine& machine);
  void factor_panel(Machine& machine, std::int64_t first, std::int64_t end,
                    std::span<const float> damping);

  const Kernels& kernels_;
  /// After construction this holds R, with each row divided by its diagonal.
  Hessian factor_;
  /// The columns from the weakest input to the strongest, which is quantized first (act-order).
  std::vector<std::int64_t> order_;
  std::vector<float> importance_;
  double cost_scale_ = 1;
};

}  // namespace kbit::cpu
