#include "train/eval/confusion.h"

#include <algorithm>

namespace kbit::train {

bool Confusion::add(int label, std::span<const float> logits) {
  const auto prediction = static_cast<int>(std::ranges::max_element(logits) - logits.begin());
  ++counts_[{label, prediction}];
  return prediction == label;
}

double Confusion::accuracy() const {
  std::int64_t right = 0;
  std::int64_t all = 0;
  for (const auto& [cell, count] : counts_) {
    right += cell.first == cell.second ? count : 0;
    all += count;
  }
  return static_cast<double>(right) / static_cast<double>(all);
}

double Confusion::macro_f1() const {
  // For each class, its rows plus its predictions, which is 2·TP + FP + FN.
  std::map<int, std::int64_t> totals;
  for (const auto& [cell, count] : counts_) {
    totals[cell.first] += count;
    totals[cell.second] += count;
  }
  double sum = 0;
  for (const auto& [cell, count] : counts_) {
    if (cell.first == cell.second)
      sum += 2 * static_cast<double>(count) / static_cast<double>(totals[cell.first]);
  }
  return sum / static_cast<double>(totals.size());
}

std::vector<std::vector<std::int64_t>> Confusion::matrix(int classes) const {
  std::vector rows(classes, std::vector<std::int64_t>(classes));
  for (const auto& [cell, count] : counts_) rows[cell.first][cell.second] = count;
  return rows;
}

}  // namespace kbit::train
