// Measurements with confidence intervals, so that noise is not taken for a gain.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace kbit {

/// A mean over rows. Its interval covers the choice of rows, and not the seed of a training run.
struct Estimate {
  double value = 0;
  /// The 95% confidence interval. Its ends are infinite if there are too few rows for one.
  double low = 0;
  double high = 0;
  /// The rows that it covers.
  std::int64_t rows = 0;
};

/// One model's figure minus another's, paired by row.
struct Difference : Estimate {
  /// "better" or "worse" if the interval excludes 0 and at least six rows differ, "same" if no row
  /// differs, and otherwise "unclear".
  std::string verdict;
};

struct Figure : Estimate {
  /// "loss", "mean_token_accuracy", or the name of a metric.
  std::string name;
  /// The difference from an adapter's base, or in a comparison from the first model.
  std::optional<Difference> difference;
};

}  // namespace kbit
