#include "train/eval/statistics.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>
#include <vector>

#include "base/error.h"

namespace kbit::train {
namespace {

/// The 97.5th percentile of the normal distribution.
constexpr double kNormalQuantile = 1.959963984540054;

/// Returns P(|T| < √dof · tan(angle)), by the finite series of Abramowitz and Stegun's 26.7.3–4.
double t_probability(double angle, std::int64_t dof) {
  const bool is_odd = dof % 2 != 0;
  const double cosine = std::cos(angle);
  double sum = 0;
  double term = is_odd ? cosine : 1;
  for (std::int64_t power = dof % 2; power <= dof - 2; power += 2) {
    sum += term;
    term *= cosine * cosine * static_cast<double>(power + 1) / static_cast<double>(power + 2);
  }
  return is_odd ? 2 / std::numbers::pi * (angle + std::sin(angle) * sum) : std::sin(angle) * sum;
}

bool is_binary_row(const RowSum& row) {
  return row.count == 0 || (row.count == 1 && (row.sum == 0 || row.sum == 1));
}

Estimate t_interval(std::span<const RowSum> rows) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  RowSum total;
  std::int64_t n = 0;
  for (const RowSum& row : rows) {
    total = {total.sum + row.sum, total.count + row.count};
    n += row.count > 0 ? 1 : 0;
  }
  const double mean = n > 0 ? total.sum / total.count : std::nan("");
  if (n < 2) return {mean, -kInfinity, kInfinity, n};
  double squares = 0;
  for (const RowSum& row : rows) squares += std::pow(row.sum - mean * row.count, 2);
  const double deviation =
      std::sqrt(squares * static_cast<double>(n) / static_cast<double>(n - 1)) / total.count;
  const double margin = t_quantile(n - 1) * deviation;
  return {mean, mean - margin, mean + margin, n};
}

}  // namespace

double t_quantile(std::int64_t degrees_of_freedom) {
  double low = 0;
  double high = std::numbers::pi / 2;
  for (int i = 0; i < 52; ++i) {
    const double middle = (low + high) / 2;
    (t_probability(middle, degrees_of_freedom) < 0.95 ? low : high) = middle;
  }
  return std::sqrt(static_cast<double>(degrees_of_freedom)) * std::tan(low);
}

Estimate estimate_mean(std::span<const RowSum> rows) {
  Estimate estimate = t_interval(rows);
  if (estimate.rows == 0 || !std::ranges::all_of(rows, is_binary_row)) return estimate;
  const double p = estimate.value;
  const double k = kNormalQuantile * kNormalQuantile / static_cast<double>(estimate.rows);
  const double margin = std::sqrt(k * p * (1 - p) + k * k / 4);
  estimate.low = std::clamp((p + k / 2 - margin) / (1 + k), 0.0, p);
  estimate.high = std::clamp((p + k / 2 + margin) / (1 + k), p, 1.0);
  return estimate;
}

std::optional<Difference> estimate_difference(std::span<const RowSum> rows,
                                              std::span<const RowSum> baseline,
                                              bool is_lower_better) {
  // With fewer differing rows, even a sign test on all of them stays above 5%.
  constexpr double kMinDifferingRows = 6;
  KBIT_CHECK(rows.size() == baseline.size());
  std::vector<RowSum> changes;
  double gains = 0;
  double losses = 0;
  bool is_binary = true;
  for (size_t i = 0; i < rows.size(); ++i) {
    if (rows[i].count == 0 || rows[i].count != baseline[i].count) continue;
    changes.push_back({rows[i].sum - baseline[i].sum, rows[i].count});
    gains += changes.back().sum > 0 ? 1 : 0;
    losses += changes.back().sum < 0 ? 1 : 0;
    is_binary = is_binary && is_binary_row(rows[i]) && is_binary_row(baseline[i]);
  }
  if (changes.empty()) return {};

  Difference difference{t_interval(changes), "unclear"};
  if (is_binary) {
    const auto n = static_cast<double>(changes.size() + 2);
    const double centre = (gains - losses) / n;
    const double margin =
        kNormalQuantile * std::sqrt(((gains + losses + 2) / n - centre * centre) / n);
    difference.low = std::max(-1.0, centre - margin);
    difference.high = std::min(1.0, centre + margin);
  }
  if (gains + losses == 0) difference.verdict = "same";
  if (gains + losses >= kMinDifferingRows && (difference.low > 0 || difference.high < 0))
    difference.verdict = (difference.high < 0) == is_lower_better ? "better" : "worse";
  return difference;
}

}  // namespace kbit::train
