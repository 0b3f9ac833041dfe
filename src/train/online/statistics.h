// Statistics in which NaN stands for a missing value, as a reward of None does in TRL.
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "kbit/train_log.h"

namespace kbit::train {

/// The mean, which is NaN if there is no value.
double nan_mean(std::span<const double> values);
/// The sample standard deviation (n - 1), which is NaN for fewer than two values.
double nan_std(std::span<const double> values);
/// Subtracts the mean. Values that differ from it only by rounding become exactly 0.
void center(std::span<double> values);
/// Divides by `deviation` + 1e-4, as TRL does.
void divide_by_deviation(std::span<double> values, double deviation);
/// Centers the values, and divides them by their standard deviation.
void standardize(std::span<double> values);

/// Cuts `values` into consecutive groups of `size`.
std::vector<std::span<double>> groups_in(std::span<double> values, size_t size);

/// Adds the mean, the least and the greatest of `values`, or zeros if there are none. In `pattern`,
/// "{}" stands for "mean", "min" and "max".
void add_spread(Metrics& metrics, std::string_view pattern, std::span<const double> values);

}  // namespace kbit::train
