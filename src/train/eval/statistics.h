// 95% confidence intervals for the mean of a score over rows, and for paired differences.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "kbit/figure.h"

namespace kbit::train {

/// The values of one row, such as its tokens' losses. Rows are taken to be independent, and the
/// values within a row are not. A row with a count of 0 is left out.
struct RowSum {
  double sum = 0;
  double count = 0;
};

/// Returns the 97.5th percentile of Student's t distribution.
double t_quantile(std::int64_t degrees_of_freedom);

/// Estimates Σsum / Σcount. If each row has one value that is 0 or 1, the interval is Wilson's
/// (1927). Otherwise it is Student's, with the ratio's variance by the delta method.
Estimate estimate_mean(std::span<const RowSum> rows);

/// Estimates `rows` minus `baseline` over the rows that have the same count in both. For values of
/// 0 or 1, the interval is Bonett and Price's (2012), and otherwise the paired t interval. Returns
/// nothing if no row is in both.
std::optional<Difference> estimate_difference(std::span<const RowSum> rows,
                                              std::span<const RowSum> baseline,
                                              bool is_lower_better);

}  // namespace kbit::train
