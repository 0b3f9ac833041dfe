#include "train/online/statistics.h"

#include <algorithm>
#include <cmath>

#include "base/strings.h"

namespace kbit::train {

double nan_mean(std::span<const double> values) {
  double sum = 0;
  double count = 0;
  for (const double value : values) {
    if (std::isnan(value)) continue;
    sum += value;
    ++count;
  }
  return count > 0 ? sum / count : std::nan("");
}

double nan_std(std::span<const double> values) {
  std::vector<double> deviations(values.begin(), values.end());
  center(deviations);
  std::erase_if(deviations, [](double value) { return std::isnan(value); });
  if (deviations.size() < 2) return std::nan("");
  double squares = 0;
  for (const double deviation : deviations) squares += deviation * deviation;
  return std::sqrt(squares / static_cast<double>(deviations.size() - 1));
}

void center(std::span<double> values) {
  double largest = 0;
  for (const double value : values) largest = std::fmax(largest, std::abs(value));
  const double mean = nan_mean(values);
  for (double& value : values) {
    value -= mean;
    if (std::abs(value) <= 1e-12 * largest) value = 0;
  }
}

void divide_by_deviation(std::span<double> values, double deviation) {
  for (double& value : values) value /= deviation + 1e-4;
}

void standardize(std::span<double> values) {
  center(values);
  divide_by_deviation(values, nan_std(values));
}

std::vector<std::span<double>> groups_in(std::span<double> values, size_t size) {
  std::vector<std::span<double>> groups;
  for (size_t first = 0; first < values.size(); first += size)
    groups.push_back(values.subspan(first, size));
  return groups;
}

void add_spread(Metrics& metrics, std::string_view pattern, std::span<const double> values) {
  const bool is_empty = values.empty();
  metrics.push_back({replace_all(pattern, "{}", "mean"), is_empty ? 0 : nan_mean(values)});
  metrics.push_back({replace_all(pattern, "{}", "min"), is_empty ? 0 : std::ranges::min(values)});
  metrics.push_back({replace_all(pattern, "{}", "max"), is_empty ? 0 : std::ranges::max(values)});
}

}  // namespace kbit::train
